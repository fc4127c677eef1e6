"""A job: the environment, the agent, the seeds, the number of steps and what is recorded."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from nsbench.agent import Agent
from nsbench.context_encoding import ContextEncoding
from nsbench.environment import MAX_STEPS, Environment
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.settings import Settings, flatten_settings
from nsbench.storage.manifest import Manifest
from nsbench.storage.schema import get_trace_window
from nsbench.utils.pytrees import remove_weak_types
from nsbench.utils.random_keys import AGENT_INIT_KEY, DRAW_KEY
from nsbench.utils.validation import require_integer

MAX_SEED = 2**31 - 1
MAX_SEEDS = 100_000
BIN_STEPS = 1_000
MAX_CHECKPOINTS = 100
MAX_EVALUATIONS = 10_000  # The limit of `steps / eval_every`, which bounds the table `evaluations`.
MAX_EVAL_STEPS = 100_000  # An evaluation cannot be interrupted.
EVAL_ACTIONS = ("sample", "mean")
_MIN_DEFAULT_EVAL_STEPS = 1_000
_EVAL_STEPS_WITHOUT_TIME_LIMIT = 10_000


class SeedRunKey(NamedTuple):
    """Identifies one seed run of a job."""

    trial: str
    seed: int


@runtime_checkable
class InitialStateSource(Protocol):
    """Supplies each seed's initial agent state. An agent that implements it is its job's source.

    Attributes:
      label: is appended to the trial's label.
      description: JSON data that identifies the source in the manifest.
      codes: the context encodings with which the states were trained.
      pretraining_steps: the environment steps that the states have learned from.
      draw_index: the job's `draw_index`.
    """

    label: str
    description: dict[str, Any]
    codes: Sequence[ContextEncoding]
    pretraining_steps: int
    draw_index: int

    def check_seeds(self, seeds: Sequence[int]) -> None:
        """Raises UsageError if one of `seeds` has no state."""

    def get_failure(self, seed: int) -> dict[str, Any] | None:
        """Returns an entry for `Shard.failures` if `seed` has failed already."""

    def read_states(self, seeds: Sequence[int]) -> Any:
        """Returns the stored states, as a pytree of arrays [len(seeds), ...]."""

    def inherit_state(self, fresh: Any, stored: Any) -> Any:
        """Returns one seed's initial state, given the result of `Agent.init`. It is traced."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The definition of a run. `make_job` builds one from a user's arguments.

    Attributes:
      trials: settings by label. They may differ from the agent's own only in floats.
      steps: the length of each seed run, excluding pretraining.
      bin_steps: the steps in one row of `curves`.
      trace: the steps [start, stop) that `trace` holds, or None for the last 5,000.
      draw_index: selects the random draws of each seed. Two jobs are paired by seed only if it is
        equal. It is 0 except in a deployment and its baselines.
      source: supplies the initial agent states. With None, they come from `agent.init` alone.
      eval_every: the steps between two evaluations, or None for none. `add_evaluation` sets it.
      eval_action: one of `EVAL_ACTIONS`.
      eval_steps: the scored steps of an evaluation in each context.
      checkpoints: the steps whose checkpoints are kept, in ascending order.
    """

    env: Environment
    agent: Agent
    trials: Mapping[str, Settings]
    seeds: Sequence[int]
    steps: int
    bin_steps: int = BIN_STEPS
    trace: tuple[int, int] | None = None
    draw_index: int = 0
    source: InitialStateSource | None = None
    eval_every: int | None = None
    eval_action: str = "sample"
    eval_steps: int | None = None
    checkpoints: Sequence[int] = ()

    @functools.cached_property
    def seed_keys(self) -> list[SeedRunKey]:
        return [SeedRunKey(trial, seed) for trial in self.trials for seed in self.seeds]

    @property
    def length(self) -> int:
        """The number of steps in all phases."""
        return self.steps + sum(x.steps * x.stride for x in self.agent.pretraining(self.env))

    @property
    def trace_window(self) -> tuple[int, int]:
        return get_trace_window(self.trace, self.steps)

    def init_agent(self, seed: jax.Array | int, settings: Settings, stored_state: Any) -> Any:
        """Returns one seed's initial agent state. `stored_state` is from `source`, or None."""
        state = self.agent.init(jax.random.fold_in(jax.random.key(seed), AGENT_INIT_KEY), settings)
        if self.source:
            state = self.source.inherit_state(state, stored_state)
        return remove_weak_types(state)

    def make_seed_key(self, seed: jax.Array | int) -> jax.Array:
        """Returns the key from which the regimes, the resets and the agent's noise are drawn."""
        key = jax.random.key(seed)
        if self.draw_index:
            key = jax.random.fold_in(jax.random.fold_in(key, DRAW_KEY), self.draw_index)
        return key


def make_job(
    env: Environment,
    agent: Agent,
    seeds: int | Iterable[int],
    steps: int,
    bin_steps: int = BIN_STEPS,
    trace: tuple[int, int] | None = None,
    *,
    eval_every: int | None = None,
    eval_action: str = "sample",
    eval_steps: int | None = None,
    checkpoints: Iterable[int] = (),
) -> Job:
    """Validates the arguments of `nsbench.run`, and returns a job with one trial."""
    if not isinstance(env, Environment):
        raise UsageError(f"env must be an Environment, as from make_env, not {env!r}.")
    if not isinstance(agent, Agent):
        raise UsageError(f"agent must be an Agent, as from make_agent, not {agent!r}.")
    if agent.spec != env.spec:
        raise UsageError(f"the agent was built for {agent.spec}, but {env.name} has {env.spec}.")
    seeds = parse_seeds(seeds)
    source = agent if isinstance(agent, InitialStateSource) else None
    if source:
        source.check_seeds(seeds)
    if trace is not None:
        if not isinstance(trace, Sequence) or len(trace) != 2:
            raise UsageError(f"trace must be a pair (start, stop), not {trace!r}.")
        start = require_integer("the trace's start", trace[0], 0, MAX_STEPS)
        trace = start, require_integer("the trace's stop", trace[1], start, MAX_STEPS)
    steps = require_integer("steps", steps, 1, MAX_STEPS)
    bin_steps = require_integer("bin_steps", bin_steps, 1, MAX_STEPS)
    trials = {make_trial_label(agent, source): agent.settings}
    draw_index = source.draw_index if source else 0
    job = Job(env, agent, trials, seeds, steps, bin_steps, trace, draw_index, source)
    return add_checkpoints(add_evaluation(job, eval_every, eval_action, eval_steps), checkpoints)


def add_evaluation(
    job: Job, eval_every: int | None, eval_action: str = "sample", eval_steps: int | None = None
) -> Job:
    """Validates these arguments of `nsbench.run`, and returns a copy of `job` that has them."""
    if eval_action not in EVAL_ACTIONS:
        raise make_unknown_name_error("eval_action", eval_action, EVAL_ACTIONS)
    if eval_every is None:
        if eval_action != "sample" or eval_steps is not None:
            raise UsageError("eval_action and eval_steps require eval_every.")
        return job
    if not (eval_every := require_integer("eval_every", eval_every, 0, MAX_STEPS)):
        return job
    if eval_every < (minimum := math.ceil(job.steps / MAX_EVALUATIONS)):
        raise UsageError(
            f"eval_every must be at least {minimum:,} for steps={job.steps:,}, got {eval_every:,}: "
            f"steps / eval_every is limited to {MAX_EVALUATIONS:,}."
        )
    eval_steps = _choose_eval_steps(job.env.spec.horizon, eval_steps)
    # Each of these raises UsageError if the environment or the agent does not support evaluation.
    job.env.count_evaluation_contexts()
    agent = job.agent.with_mean_action() if eval_action == "mean" else job.agent
    jax.eval_shape(lambda state: agent.keep_learned(state, state), agent.state_like())
    return dataclasses.replace(
        job, eval_every=eval_every, eval_action=eval_action, eval_steps=eval_steps
    )


def choose_default_eval_every(default: int, steps: int, stored: Manifest | None) -> int:
    """Returns a `stored` run's interval, or the least multiple of `default` that `steps` allows."""
    if stored:
        return stored.eval_every or 0
    return default * math.ceil(steps / (default * MAX_EVALUATIONS))


def _choose_eval_steps(horizon: int | None, requested: int | None) -> int:
    """Returns a number of steps in which an episode always ends, if `horizon` allows one."""
    if horizon and horizon > MAX_EVAL_STEPS:
        minimum, default = 1, _EVAL_STEPS_WITHOUT_TIME_LIMIT
    else:
        minimum = horizon or 1
        default = minimum * math.ceil(_MIN_DEFAULT_EVAL_STEPS / minimum)
    if requested is None:
        return default
    return require_integer("eval_steps", requested, minimum, MAX_EVAL_STEPS)


def add_checkpoints(job: Job, checkpoints: Iterable[int]) -> Job:
    """Validates this argument of `nsbench.run`, and returns a copy of `job` that has it."""
    if isinstance(checkpoints, str) or not isinstance(checkpoints, Iterable):
        raise UsageError(f"checkpoints must be a list of steps, not {checkpoints!r}.")
    steps = list(itertools.islice(checkpoints, MAX_CHECKPOINTS + 1))
    if len(steps) > MAX_CHECKPOINTS:
        raise UsageError(f"checkpoints must have at most {MAX_CHECKPOINTS} steps.")
    steps = sorted({require_integer("a checkpoint's step", x, 1, job.steps) for x in steps})
    return dataclasses.replace(job, checkpoints=tuple(steps))


def parse_seeds(seeds: int | Iterable[int]) -> list[int]:
    """Returns a list of distinct valid seeds. An integer n stands for `range(n)`."""
    if not isinstance(seeds, Iterable):
        seeds = range(require_integer("seeds", seeds, 1, MAX_SEEDS))
    seeds = itertools.islice(seeds, MAX_SEEDS + 1)
    seeds = [require_integer("a seed", seed, 0, MAX_SEED) for seed in seeds]
    require_integer("the number of seeds", len(seeds), 1, MAX_SEEDS)
    if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise UsageError(f"seed {repeated[0]} is given twice, and would count as two seed runs.")
    return seeds


def make_trial_label(agent: Agent, source: InitialStateSource | None = None) -> str:
    """Returns the non-default settings of `agent`, such as "width=128", and the source's label."""
    defaults, settings = flatten_settings(agent.defaults), flatten_settings(agent.settings)
    parts = [f"{name}={value}" for name, value in settings.items() if value != defaults.get(name)]
    if source:
        parts.append(source.label)
    return ",".join(parts) or "default"
