"""Decides whether the runs of one scenario definition had the same environment."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from nsbench.storage.manifest import Manifest
from nsbench.storage.probe import PROBE_NAME, Probe, read_probe
from nsbench.storage.probe_comparison import find_probe_difference

# The libraries that supply an engine's physics, models and tasks.
PHYSICS_LIBRARIES = {
    "mujoco": ("mujoco", "gymnasium"),
    "mjx": ("mujoco", "mujoco-mjx", "gymnasium", "brax"),
}
_SPEC_KEYS = ("obs_shape", "action_size", "discrete", "horizon")


@dataclasses.dataclass(frozen=True, eq=False)
class StoredEnvironment:
    """The manifest and the probe of a run, which together identify its environment."""

    run: Manifest
    probe: Probe | None

    @classmethod
    def read(cls, directory: Path, run: Manifest) -> Self:
        """Reads the probe of the run in `directory`, if it has one."""
        return cls(run, read_probe(directory / PROBE_NAME))


def get_physics_versions(run: Manifest) -> dict[str, str]:
    """Returns the versions of the libraries that can change the environment of `run`."""
    names = PHYSICS_LIBRARIES.get(run.engine, ())
    return {name: run.versions[name] for name in names if name in run.versions}


def describe_version_differences(runs: Iterable[Manifest]) -> str | None:
    """Returns a phrase such as "mujoco 3.1.0 and 4.2.0", or None if the physics versions agree."""
    versions: dict[str, set[str]] = {}
    for run in runs:
        for name, version in get_physics_versions(run).items():
            versions.setdefault(name, set()).add(version)
    phrases = [f"{name} {' and '.join(sorted(x))}" for name, x in versions.items() if len(x) > 1]
    return ", ".join(phrases) or None


def find_environment_difference(first: StoredEnvironment, second: StoredEnvironment) -> str | None:
    """Returns a clause that says why the two cannot be compared, or None if they can.

    Probes decide if both runs have one. Otherwise only identical code shows equal behavior.
    """
    versions = describe_version_differences([first.run, second.run])
    suffix = f" (with {versions})" if versions else ""
    for key in _SPEC_KEYS:
        if (value := first.run.spec.get(key)) != (other := second.run.spec.get(key)):
            return f"{key} is {value} in one and {other} in the other{suffix}"
    if first.probe and second.probe:
        quantity = find_probe_difference(first.probe, second.probe)
        return quantity and f"their {quantity} differ{suffix}"
    if not has_same_code(first.run, second.run):
        return f"one has no probe, and their code, engines or libraries differ{suffix}"
    # Runs of the same commit are comparable, even if both have uncommitted changes.
    if first.run.commit != second.run.commit and any(
        not x.probe and may_have_untraced_edits(x.run) for x in (first, second)
    ):
        return "one has no probe, and was made with uncommitted changes"
    return None


def may_have_untraced_edits(run: Manifest) -> bool:
    """Returns whether no stored hash would reveal an edit of the C engine's model or substeps."""
    return run.engine == "mujoco" and not run.physics_code and str(run.commit).endswith("-dirty")


def has_same_code(first: Manifest, second: Manifest) -> bool:
    """Returns whether the stored hashes and versions of the two environments are equal."""
    if describe_version_differences([first, second]):
        return False
    physics_codes = {first.physics_code, second.physics_code} - {None}
    return first.env_code == second.env_code and len(physics_codes) < 2


def group_environments(environments: Sequence[StoredEnvironment]) -> list[list[StoredEnvironment]]:
    """Partitions the runs of one scenario definition into groups that can be compared pairwise.

    A run without a probe joins the group of a run with the same code.
    """
    groups: list[list[StoredEnvironment]] = []
    for environment in sorted(environments, key=lambda x: x.probe is None):
        if group := next((x for x in groups if _matches_group(environment, x)), None):
            group.append(environment)
        else:
            groups.append([environment])
    return groups


def find_group_difference(
    group: Sequence[StoredEnvironment], others: Sequence[StoredEnvironment]
) -> str | None:
    """Returns the first difference between the runs that represent two groups."""
    pairs = itertools.product(_select_representatives(group), _select_representatives(others))
    return next(filter(None, itertools.starmap(find_environment_difference, pairs)), None)


def _matches_group(environment: StoredEnvironment, group: Sequence[StoredEnvironment]) -> bool:
    if environment.probe:  # Equality within a tolerance is not transitive.
        return not find_group_difference([environment], group)
    return any(not find_environment_difference(environment, other) for other in group)


def _select_representatives(group: Sequence[StoredEnvironment]) -> list[StoredEnvironment]:
    """Returns one run for each distinct probe, or the first run if none has a probe."""
    distinct: dict[bytes, StoredEnvironment] = {x.probe.digest: x for x in group if x.probe}
    return list(distinct.values() or group[:1])
