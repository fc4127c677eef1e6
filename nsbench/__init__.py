"""Non-stationary environments, streaming agents, and a runner for many seeds.

Names are imported on first use, so `import nsbench` is fast and initializes no JAX backend.
"""

import importlib
from pathlib import Path
from typing import Any

from nsbench.utils.garbage_collection import pause_garbage_collection

# An editable install of a checkout without symbolic links finds its subpackages at the top level.
if not Path(__file__).with_name("agents").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

_PUBLIC = {
    "nsbench.agent": ("AGENTS", "Agent", "DeferredUpdate", "Situated", "Transition", "make_agent"),
    "nsbench.agents.avg.agent": ("AVG",),
    "nsbench.agents.common.layers": ("Linear",),
    "nsbench.agents.common.network_metrics": ("compute_network_metrics",),
    "nsbench.agents.parts.conditioning": ("CONDITIONINGS", "Conditioning"),
    "nsbench.agents.parts.layers": ("Layer",),
    "nsbench.agents.parts.learner": ("StreamingLearner",),
    "nsbench.agents.parts.networks": ("NETWORKS", "Network"),
    "nsbench.agents.parts.transforms": ("NetworkStep", "TRANSFORMS", "Transform"),
    "nsbench.agents.parts.update_rules": ("UPDATE_RULES", "UpdateRule", "UpdateStep"),
    "nsbench.agents.stream_ac.agents": ("IntentionalAC", "StreamAC", "StreamAC2026"),
    "nsbench.agents.stream_ac.rac": ("StreamRAC",),
    "nsbench.agents.stream_ac.whitened": ("WhitenedAC",),
    "nsbench.agents.wrappers.context": ("context",),
    "nsbench.agents.wrappers.oracle": ("oracle",),
    "nsbench.agents.wrappers.deployment": ("deploy",),
    "nsbench.agents.detectors.base": ("DETECTORS", "Detector"),
    "nsbench.agents.wrappers.restart": ("restart",),
    "nsbench.agents.filters.base": ("FILTERS", "Filter"),
    "nsbench.environment": (
        "Environment",
        "EvaluationContexts",
        "Regime",
        "Spec",
        "Step",
        "WRAPPERS",
        "Wrapper",
    ),
    "nsbench.envs.registration": ("make_env",),
    "nsbench.envs.factors.base": ("WrapperFactor", "factor"),
    "nsbench.envs.factors.binding": ("Knob",),
    "nsbench.envs.scene": ("Floor", "Pose", "Scene", "View"),
    "nsbench.envs.schedules.base": ("SCHEDULES", "Schedule"),
    "nsbench.envs.task": ("Outcome", "Parts", "TASKS", "Task"),
    "nsbench.envs.tasks.gymnax_task": ("register_gymnax",),
    "nsbench.envs.tasks.robots.brax_task": ("BraxTask",),
    "nsbench.envs.tasks.robots.robot": ("Robot",),
    "nsbench.envs.wrappers.stateful": ("StatefulWrapper",),
    "nsbench.errors": ("RunError", "UsageError"),
    "nsbench.experiments.scoring.tables": ("compute_continual_metrics", "compute_scores"),
    "nsbench.experiments.suite": ("load_suite",),
    "nsbench.experiments.sweeps.driver": ("sweep",),
    "nsbench.experiments.videos.driver": ("render",),
    "nsbench.experiments.reports.driver": ("report",),
    "nsbench.experiments.gymnasium_adapter.adapter": ("to_gymnasium",),
    "nsbench.phase": ("Pretraining",),
    "nsbench.analysis.results": ("Results", "load"),
    "nsbench.execution.runner": ("run",),
    "nsbench.settings": ("Settings", "override_settings", "setting"),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
_SUBMODULES = ("plots", "testing")
__all__ = sorted([*_MODULES, *_SUBMODULES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"nsbench.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'nsbench' has no attribute {name!r}")
    with pause_garbage_collection():
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
