"""Importing this module registers the scenarios with Gymnasium. It does not import JAX.

An ID such as "nsbench/cheetah-dir-v1" has the scenario's name and version.
"""

import tomllib
from pathlib import Path

import gymnasium

import nsbench

_ENTRY_POINT = "nsbench.experiments.gymnasium_adapter.adapter:make_registered_env"


def _register_scenarios() -> None:
    paths = (path for root in nsbench.__path__ for path in Path(root).glob("envs/scenarios/*.toml"))
    for path in sorted(paths):
        version = tomllib.loads(path.read_text("utf-8-sig")).get("version", 1)
        gymnasium.register(
            f"nsbench/{path.stem}-v{version}",
            entry_point=_ENTRY_POINT,
            vector_entry_point=_ENTRY_POINT,
            kwargs={"scenario": path.stem},
        )


_register_scenarios()
