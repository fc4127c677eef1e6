"""Groups runs whose agents may be compared: same definition, budget and environment behavior."""

import collections
import dataclasses
from collections.abc import Sequence

from nsbench.experiments.reference_probes import read_environment
from nsbench.storage.compatibility import get_scenario_identity, hash_json
from nsbench.storage.environment_identity import (
    StoredEnvironment,
    find_group_difference,
    group_environments,
)
from nsbench.storage.manifest import Manifest
from nsbench.storage.stored_run import StoredRun


@dataclasses.dataclass(frozen=True, eq=False)
class ScenarioGroup:
    """The runs of one scenario in a report.

    Attributes:
      definition_key: the result of `hash_definition`. Several groups can share it.
      key: a hash that identifies this group.
    """

    definition_key: str
    key: str
    environments: Sequence[StoredEnvironment]

    def find_difference(self, others: Sequence[StoredEnvironment]) -> str | None:
        """Returns why the runs `others`, of the same definition, cannot join this group."""
        return find_group_difference(self.environments, others)


def hash_definition(run: Manifest) -> str:
    """Returns a hash of the scenario's name, definition and number of steps."""
    return hash_json(run.env, run.steps, get_scenario_identity(run))


def group_runs(runs: Sequence[StoredRun]) -> list[ScenarioGroup]:
    """Returns the group of each of `runs`."""
    environments = [read_environment(run) for run in runs]
    by_definition = collections.defaultdict(list)
    for environment in environments:
        by_definition[hash_definition(environment.run)].append(environment)
    groups: dict[StoredEnvironment, ScenarioGroup] = {}
    for key, members in by_definition.items():
        partition = group_environments(members)
        for index, subset in enumerate(partition):
            group_key = hash_json(key, index) if len(partition) > 1 else key
            groups |= dict.fromkeys(subset, ScenarioGroup(key, group_key, subset))
    return [groups[environment] for environment in environments]
