"""Deployment: the agents of a stored run continue in another scenario, frozen or learning."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from nsbench.agent import AGENTS, PRETRAINING_ONLY, Agent, AgentWrapper, DeferredUpdate, make_agent
from nsbench.agents.wrappers.source_run import SourceRun
from nsbench.context_encoding import encode_context, find_incompatibility, get_encoded_size
from nsbench.environment import Environment, Regime, Spec
from nsbench.errors import UsageError
from nsbench.runtime import hardware
from nsbench.runtime.job import InitialStateSource
from nsbench.settings import flatten_settings, is_settings, override_settings, restore_omitted_parts
from nsbench.storage.compatibility import hash_source_run
from nsbench.utils import pytrees

_PARTS_THAT_READ_WEIGHTS = ("network", "conditioning")


def deploy(
    directory: str | os.PathLike[str],
    env: Environment,
    /,
    *,
    agent: str | None = None,
    frozen: bool = False,
    seed_shift: int | None = None,
    trial: str | None = None,
    from_env: str | None = None,
    step: int | None = None,
    **settings: Any,
) -> Agent:
    """Returns an agent for `nsbench.run` that starts each seed from its state in a stored run.

    Args:
      directory: a run, a sweep, or a directory of runs. The agent must be registered in this
        process. `from_env`, `agent` and `trial` are required only where several runs match.
      env: the new environment. Its observations and actions must have the shapes of the run's.
      agent: the name of the stored agent. If `directory` holds only one, this can instead name a
        replacement with the same state: `frozen_pad` for `pad`.
      frozen: whether the agent stops learning. It still samples actions and infers the context.
      seed_shift: by default, each seed keeps its number and gets new random draws. If it is set,
        the agent of seed s gets the number s + seed_shift and the draws that this seed has in
        the source run, so 0 replays the regimes and the initial states of that run.
      trial: the label of the trial. The default in a sweep is the one that its tuning chose.
      from_env: the name of the scenario on which the agent was trained.
      step: the step of a checkpoint that the run has kept. The default is the final state, which
        requires a finished run.
      **settings: replace the run's settings, such as the step size.
    """
    source = SourceRun(directory, trial, seed_shift, step, agent=agent, env=from_env)
    return deploy_source(source, env, agent, frozen, settings)


def deploy_source(
    source: SourceRun,
    env: Environment,
    agent: str | None,
    frozen: bool,
    settings: Mapping[str, Any],
) -> Agent:
    """Deploys the agents of `source`. The other arguments are those of `deploy`."""
    directory = source.directory
    stored_name, spec = source.manifest.agent, _get_learner_spec(source, env)
    if agent not in (None, stored_name) and not _is_interchangeable(agent, stored_name):
        raise UsageError(f"{directory} holds {stored_name}, and not {agent}.")
    defaults = AGENTS[stored_name].defaults
    stored = restore_omitted_parts(source.settings, defaults)
    for name, value in (flatten_settings(defaults) | stored).items():
        if name in _PARTS_THAT_READ_WEIGHTS and settings.get(name, value) != value:
            raise UsageError(f"{name} cannot change: the stored weights are those of {value}.")
    learner = make_agent(agent or stored_name, spec, **{**stored, **settings})

    for name, value in flatten_settings(learner.settings).items():
        is_fixed = learner.adjustable is not None and name not in learner.adjustable
        if is_fixed and value != stored.get(name, value):
            raise UsageError(f"{name} cannot change: {stored_name} has been pretrained with it.")
    state_shapes = learner.state_like()
    arrays = {name: rows[0] for name, rows in source.read_arrays(source.seeds[:1]).items()}
    if not pytrees.match_shapes(arrays, state_shapes):
        if (frames := source.manifest.build_spec().frames) != spec.frames:
            raise UsageError(
                f"{directory} was trained on stacks of {frames} frames, and {env.name} has "
                f"{spec.frames}. A wrapper that keeps the stack must set self.spec = env.spec."
            )
        raise UsageError(
            f"the state in {directory} does not match {learner.name}. Its code has changed, or a "
            "setting that decides a shape."
        )
    if floats := {k: x for k, x in stored.items() if k in settings and type(x) is float}:
        _check_floats_are_adjustable(learner, floats)
    if frozen:  # Raises UsageError now if the learner does not define `keep_learned`.
        jax.eval_shape(learner.keep_learned, state_shapes, state_shapes)
    return Deployed(learner, env.spec, source, frozen)


def _get_learner_spec(source: SourceRun, env: Environment) -> Spec:
    """Returns the spec of `env`, with the source run's context size if the agent is an oracle."""
    source_spec, directory = source.manifest.build_spec(), source.directory
    for key in ("obs_shape", "action_size", "discrete"):
        if (stored := getattr(source_spec, key)) != (requested := getattr(env.spec, key)):
            raise UsageError(f"{directory} has the {key} {stored}, and {env.name} has {requested}.")
    if "context" not in source.manifest.privileges:
        return env.spec
    if reason := find_incompatibility(source.encodings, env.codes):
        raise UsageError(f"the agent in {directory} cannot receive {env.name}'s context: {reason}.")
    return dataclasses.replace(env.spec, context_size=get_encoded_size(source.encodings))


def _is_interchangeable(name: str, other_name: str) -> bool:
    """Returns whether two agents differ only after a pretraining that they share."""
    a, b = AGENTS[name], AGENTS[other_name]
    same = a.init is b.init and a.pretraining is b.pretraining and a.defaults == b.defaults
    return same and a.privileges == b.privileges and not (a.lifelong or b.lifelong)


def _check_floats_are_adjustable(agent: Agent, stored_values: dict[str, float]) -> None:
    """Rejects a changed float that `init` copies into the state, where the old value would win."""
    stored_settings = override_settings(agent.settings, stored_values)
    settings = jax.tree.map(lambda *x: np.array(x, np.float32), agent.settings, stored_settings)
    options = hardware.get_compiler_options(jax.default_backend(), optimize=False)
    init = jax.vmap(lambda settings: agent.init(jax.random.key(0), settings))
    states = jax.jit(init, compiler_options=options)(settings)
    inherited = jax.tree.map(lambda x: None if is_settings(x) else x, states, is_leaf=is_settings)
    for field, (requested, stored) in pytrees.to_arrays(inherited).items():
        if not np.array_equal(requested, stored):
            names = " or ".join(stored_values)
            raise UsageError(f"{names} cannot change: init has copied it into the field {field}.")


@runtime_checkable
class _AdaptsAfterPretraining(Protocol):
    """An agent that is not `lifelong`, and yet can keep what it has adapted between episodes."""

    def discard_adaptation(self, state: Any) -> Any:
        """Returns `state` as it was at the end of pretraining."""


class Deployed(AgentWrapper, InitialStateSource):
    """A learner that starts from the states in `source`. It is the source of its own job."""

    def __init__(self, learner: Agent, spec: Spec, source: SourceRun, frozen: bool) -> None:
        super().__init__(spec, learner.settings)
        manifest = source.manifest
        self.learner, self._source, self._frozen = learner, source, frozen
        self.name, self.lifelong = learner.name, learner.lifelong and not frozen
        self.defaults = learner.defaults  # type: ignore[misc]
        # The pretraining privileges are those of the source run, where the pretraining took place.
        online_privileges = {x for x in learner.privileges if not x.endswith(PRETRAINING_ONLY)}
        self.privileges = frozenset(manifest.privileges) | online_privileges

        self.codes, self.draw_index = source.encodings, source.draw_index
        online_steps = source.trained_steps if manifest.lifelong else 0
        self.pretraining_steps = manifest.pretraining_steps + online_steps
        self.description = {
            "env": manifest.env,
            "steps": source.trained_steps,
            "trial": source.trial,
            "hash": hash_source_run(manifest),
            "frozen": frozen,
            "seed_shift": source.seed_shift,
        }
        self.label = f"from={manifest.env}"
        if source.step:
            self.description["step"] = source.step
            self.label += f",from_step={source.step}"
        if frozen:
            self.label += ",frozen"

    def keep_learned(self, trained: Any, state: Any) -> Any:
        return self.learner.keep_learned(trained, state)

    def get_deferred_update(self) -> DeferredUpdate | None:
        return None if self._frozen else super().get_deferred_update()

    def told(self, regime: Regime) -> jax.Array:
        """Uses the source run's encodings, so that a held-out range differs from the known one."""
        return encode_context(self.codes, regime.context)

    def pretraining(self, env: Environment) -> tuple[()]:
        return ()

    def check_seeds(self, seeds: Sequence[int]) -> None:
        self._source.check_seeds(seeds)

    def get_failure(self, seed: int) -> dict[str, Any] | None:
        """Keeps a failure from the source run, so that the results have no survivorship bias."""
        failure = self._source.get_failure(seed)
        return failure and failure | {"phase": "the run that it starts from"}

    def read_states(self, seeds: Sequence[int]) -> Any:
        shapes = jax.tree.map(lambda x: x.update(shape=(len(seeds), *x.shape)), self.state_like())
        return pytrees.from_arrays(self._source.read_arrays(seeds), shapes)

    def inherit_state(self, fresh: Any, stored: Any) -> Any:
        """Returns `stored` with the settings of `fresh`, and without its unfinished episode."""
        state = jax.tree.map(
            lambda new, old: new if is_settings(new) else old, fresh, stored, is_leaf=is_settings
        )
        if isinstance(self.learner, _AdaptsAfterPretraining):
            state = self.learner.discard_adaptation(state)
        return self.abandon_episode(state if self.lifelong else self.keep_learned(state, state))

    def _replace_inner(self, state: Any, inner_state: Any) -> Any:
        # For a frozen agent, the compiler removes the unused gradients.
        return self.learner.keep_learned(state, inner_state) if self._frozen else inner_state
