"""Builds the single-regime environments of the from-scratch runs for forward transfer."""

import functools
from collections.abc import Sequence

from nsbench.environment import Environment
from nsbench.envs.registration import make_env
from nsbench.errors import UsageError
from nsbench.experiments.sweeps.plan import Plan
from nsbench.experiments.sweeps.trials import TrialSet


def build_scratch_envs(
    plan: Plan, trial_sets: Sequence[TrialSet], notes: list[str]
) -> dict[tuple[str, str], list[Environment]]:
    """Returns one environment for each trained regime, by (scenario name, agent).

    Args:
      plan: the result is empty unless it requests `forward_transfer`.
      trial_sets: the result of `build_trial_sets` or `rebuild_on_mjx` for `plan`.
      notes: receives a message for each scenario and agent that is omitted.

    Raises:
      UsageError: if a scenario cannot list its regimes.
    """
    if not plan.forward_transfer:
        return {}
    envs = {x.env.name: x.env for x in trial_sets}
    definitions = dict(zip(envs, plan.scenarios, strict=True))

    @functools.cache
    def build_envs(env_name: str) -> list[Environment]:
        env, (name, changes) = envs[env_name], definitions[env_name]
        try:
            count = env.count_evaluation_contexts(include_held_out=False)
        except UsageError as error:
            raise UsageError(f"forward_transfer on {env_name}: {error}") from None
        if count < 2:
            notes.append(f"No forward transfer on {env_name}: it has one regime.")
            return []
        engine = "auto" if env.engine == "jax" else env.engine
        return [make_env(name, engine, **{**changes, "fixed_regime": i}) for i in range(count)]

    scratch_envs = {}
    for trial_set in trial_sets:
        env, agent = trial_set.env, trial_set.agent
        if any(trial.pretraining(env) for trial in trial_set.trials.values()):
            notes.append(f"No forward transfer for {agent}, because it pretrains.")
        else:
            scratch_envs[env.name, agent] = build_envs(env.name)
    return scratch_envs
