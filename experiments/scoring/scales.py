"""Decides which fixed returns apply to a run, and stores those of a user's suite beside it."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nsbench.analysis.scores import ScoreScale
from nsbench.environment import Environment
from nsbench.experiments import reference_probes
from nsbench.experiments.suite import Suite, load_builtin_suites
from nsbench.storage.compatibility import get_scenario_identity
from nsbench.storage.environment_identity import StoredEnvironment
from nsbench.storage.manifest import Manifest
from nsbench.storage.probe_comparison import find_probe_difference
from nsbench.storage.sweep_index import SWEEP_INDEX_NAME
from nsbench.utils import files
from nsbench.utils.parsing import read_toml

SCALE_DIRECTORY = "scales"

# `envs.registration` lists these too, but importing it takes half a second.
_SCENARIO_DIRECTORY = Path(__file__).parents[2] / "envs/scenarios"


def find_scale(
    environments: Sequence[StoredEnvironment],
    directories: Iterable[Path] = (),
    suite: Suite | None = None,
) -> ScoreScale | str:
    """Returns the fixed returns for runs of one scenario, or a clause that says why none apply.

    Those of `suite` take precedence over those that a user's suite has stored, and these over the
    built-in ones.

    Args:
      environments: the manifests and probes of runs that share a name, definition and behavior.
      directories: the directories of these runs.
      suite: a user's suite.
    """
    run = environments[0].run
    if suite and suite.path:
        for scenario, scale in suite.scales.items():
            if _is_named_after(run.env, scenario):
                is_unmodified = _has_definition(run, _read_definition(scenario))
                return scale if is_unmodified else _describe_change(scale)
    stored = {x for path in directories if (x := _read_stored_scale(path, run))}
    if len({(scale.baseline, scale.expert) for scale in stored}) > 1:
        suites = " and ".join(sorted({scale.suite for scale in stored}))
        return f"its runs have stored different fixed returns ({suites})"
    if stored:
        return min(stored, key=dataclasses.astuple)
    return _find_builtin_scale(environments)


def store_suite_scale(directory: Path, suite: Suite, scenario: str, env: Environment) -> None:
    """Stores the fixed returns of a user's `suite` with the definition to which they apply.

    Args:
      directory: the directory of a run or a sweep. An earlier scale of `env` in it is replaced.
      suite: the suite. A built-in one stores nothing.
      scenario: the name or path from which `env` was built.
      env: the environment of the runs.
    """
    if not suite.path or scenario not in suite.scenarios or not _is_named_after(env.name, scenario):
        return
    path = _get_scale_path(directory, env.name)
    with files.report_write_errors(directory):
        if scale := suite.scales.get(scenario):
            files.write_json(path, {"definition": _read_definition(scenario), "scale": vars(scale)})
        else:
            path.unlink(missing_ok=True)


def find_sweep_directory(run_directory: Path) -> Path | None:
    """Returns the directory of the sweep that has a job in `run_directory`, if there is one."""
    directory = run_directory.resolve().parent.parent
    return directory if (directory / SWEEP_INDEX_NAME).is_file() else None


def _find_builtin_scale(environments: Sequence[StoredEnvironment]) -> ScoreScale | str:
    run = environments[0].run
    scales = {name: x for suite in load_builtin_suites() for name, x in suite.scales.items()}
    # `make_env` appends its changes in parentheses, and `Wrapper` appends "+" and its name.
    name = re.split(r"[(+]", run.env)[0]
    if not (scale := scales.get(name)):
        return "no suite gives it fixed returns"
    if not _is_named_after(run.env, name) or not _has_definition(run, _read_definition(name)):
        return _describe_change(scale)
    expected = reference_probes.load_probe(name)
    probes = {x.probe.digest: x.probe for x in environments if x.probe}
    if not expected or not probes:
        return f"no probe shows that it has the environment of the suite {scale.suite}"
    for probe in probes.values():
        if quantity := find_probe_difference(expected, probe):
            return f"its {quantity} differ from those in the suite {scale.suite}"
    return scale


def _describe_change(scale: ScoreScale) -> str:
    return f"the fixed returns of the suite {scale.suite} apply only to the unmodified scenario"


def _has_definition(run: Manifest, definition: dict[str, Any]) -> bool:
    """Returns whether `run` has `definition`, apart from the keys that do not affect training."""
    expected = dataclasses.replace(run, scenario=definition)
    return get_scenario_identity(run) == get_scenario_identity(expected)


def _read_definition(scenario: str) -> dict[str, Any]:
    """Returns the definition of a built-in scenario, a scenario file or a task."""
    path = Path(scenario) if Path(scenario).suffix else _SCENARIO_DIRECTORY / f"{scenario}.toml"
    return read_toml(path)[0] if path.is_file() else {"task": scenario}


def _is_named_after(env_name: str, scenario: str) -> bool:
    """Returns whether `make_env(scenario, **changes)` can give the name `env_name`."""
    path = Path(scenario)
    labels = (path.stem, f"./{path.name}") if path.suffix else (scenario,)
    return any(re.fullmatch(rf"{re.escape(label)}(\(.*\))?", env_name) for label in labels)


def _read_stored_scale(run_directory: Path, run: Manifest) -> ScoreScale | None:
    path = _get_scale_path(find_sweep_directory(run_directory) or run_directory, run.env)
    if not path.is_file():
        return None
    data = files.read_json(path)
    with files.report_parse_errors(path):
        return ScoreScale(**data["scale"]) if _has_definition(run, data["definition"]) else None


def _get_scale_path(directory: Path, env_name: str) -> Path:
    return directory / SCALE_DIRECTORY / f"{files.make_slug(env_name)}.json"
