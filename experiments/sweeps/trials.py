"""Builds and validates the scenarios and agents of a plan, without compiling or writing."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from nsbench.agent import AGENTS, Agent, make_agent
from nsbench.environment import Environment
from nsbench.envs.registration import make_env
from nsbench.errors import UsageError
from nsbench.experiments.sweeps.evaluation import EvaluationOptions
from nsbench.experiments.sweeps.plan import Plan
from nsbench.experiments.sweeps.search import generate_trials
from nsbench.experiments.sweeps.trial_groups import TrialGroup, group_trials
from nsbench.runtime.evaluation import find_evaluation_error
from nsbench.runtime.job import Job, make_trial_label
from nsbench.settings import flatten_settings
from nsbench.storage.sweep_index import TuningRecord


@dataclasses.dataclass(frozen=True)
class TrialSet:
    """The trials of one agent on one scenario.

    Attributes:
      scenario: the name or path of the scenario.
      env: the scenario, on the sweep's engine.
      trials: one agent for each combination of settings, by label. All scenarios have one order.
      groups: the same trials, grouped by compiled program.
      searched: the names of the settings that tuning chooses. It is empty without tuning.
      evaluation: the options of the reported jobs.
    """

    scenario: str
    env: Environment
    agent: str
    trials: Mapping[str, Agent]
    groups: Sequence[TrialGroup]
    searched: list[str]
    evaluation: EvaluationOptions

    @property
    def min_group_size(self) -> int:
        """The smallest number of reported trials that share a compiled program."""
        return 1 if self.searched else min(len(group.trials) for group in self.groups)

    def select_trial(self, trial: str) -> TrialGroup:
        """Returns a group that has only the trial with the label `trial`."""
        (group,) = (group for group in self.groups if trial in group.trials)
        return dataclasses.replace(group, trials={trial: self.trials[trial]})

    def make_tuning_record(self, plan: Plan) -> TuningRecord:
        """Returns the record of the tuning that `plan` requests, without scores."""
        return TuningRecord(
            env=self.env.name,
            agent=self.agent,
            trials=list(self.trials),
            searched=self.searched,
            seeds=plan.tuning_seeds,
            steps=plan.tuning.steps or plan.get_steps(self.env),
            score=plan.tuning.score,
            shared=plan.tuning.shared,
        )


def build_trial_sets(plan: Plan, notes: list[str]) -> list[TrialSet]:
    """Returns one set for each scenario and agent, on the engine that suits a CPU.

    It appends a message to `notes` for each agent that the suite's evaluation cannot apply to.
    """
    engine = "mujoco" if plan.engine == "mujoco" else "auto"
    envs = [make_env(name, engine, seeds=1, **changes) for name, changes in plan.scenarios]
    name, count = collections.Counter(env.name for env in envs).most_common(1)[0]
    if count > 1:
        raise UsageError(f"two of the scenarios are named {name}.")
    trial_sets = [
        _build_trial_set(plan, name, env, agent)
        for (name, _), env in zip(plan.scenarios, envs, strict=True)
        for agent in plan.settings
    ]
    # Tracing is slow, so it follows the validation of all scenarios and agents.
    trial_sets = [dataclasses.replace(x, groups=group_trials(x.env, x.trials)) for x in trial_sets]
    return [
        dataclasses.replace(x, evaluation=_check_evaluation(plan, x, notes)) for x in trial_sets
    ]


def rebuild_on_mjx(plan: Plan, trial_sets: Sequence[TrialSet]) -> list[TrialSet]:
    """Returns copies of `trial_sets` whose environments use the MJX engine."""
    envs = [make_env(name, "mjx", **changes) for name, changes in plan.scenarios]
    envs_by_name = {env.name: env for env in envs}
    return [dataclasses.replace(x, env=envs_by_name[x.env.name]) for x in trial_sets]


def _build_trial_set(plan: Plan, scenario: str, env: Environment, agent: str) -> TrialSet:
    suite_settings = {}
    if suite := plan.suite:  # A scenario outside the suite gets only the budget's settings.
        suite = dataclasses.replace(suite, scenarios={scenario: {}, **suite.scenarios})
        suite_settings = suite.settings(scenario, agent, plan.budget)
    try:
        defaults = flatten_settings(AGENTS[agent].defaults)
        overrides = generate_trials(plan.settings[agent], defaults, plan.tuning.samples)
        agents = [make_agent(agent, env, **suite_settings | x) for x in overrides]
        agents[0].pretraining(env)  # Raises UsageError for an unsupported environment.
    except UsageError as error:
        raise UsageError(f"{agent} on {env.name}: {error}") from None
    trials = {make_trial_label(trial): trial for trial in agents}
    first, *others = (flatten_settings(trial.settings) for trial in trials.values())
    names = dict.fromkeys(itertools.chain(first, *others)) if plan.tuning.choose else {}
    searched = [name for name in names if any(x.get(name) != first.get(name) for x in others)]
    return TrialSet(
        scenario, env, agents[0].name, trials, (), searched, plan.get_evaluation(scenario)
    )


def _check_evaluation(plan: Plan, trial_set: TrialSet, notes: list[str]) -> EvaluationOptions:
    """Validates the options before any tuning, and drops a suite's default that cannot apply."""
    env, options = trial_set.env, trial_set.evaluation
    label = f"{trial_set.agent} on {env.name}"
    for group in (group for group in trial_set.groups if not group.error):
        agent = next(iter(group.trials.values()))
        if options.every and options.is_default and (error := find_evaluation_error(env, agent)):
            notes.append(f"{label} runs without evaluation: {error}")
            options = dataclasses.replace(options, every=None)
        try:
            options.apply_to(Job(env, agent, {"": agent.settings}, [0], plan.get_steps(env)))
        except UsageError as cause:
            raise UsageError(f"{label}: {cause}") from None
    return options
