"""Builds Gymnasium's `info`, for one environment or a batch."""

from collections.abc import Collection
from typing import Any

from nsbench.environment import Regime, Step

# The keys that each privilege adds to the `info` of a recorded environment.
_PRIVILEGED_KEYS = {
    "context": ("context", "features", "next_features"),
    "regime": Regime._fields,
    "hint": ("hint",),
}


class InfoBuilder:
    """Selects the ground truth that an agent receives.

    Args:
      privileges: those that the agent of a recorded run declares, or None to select everything.
    """

    def __init__(self, privileges: Collection[str] | None) -> None:
        self._reset_keys = self._step_keys = None
        if privileges is not None:
            keys = [key for name in privileges for key in _PRIVILEGED_KEYS.get(name, ())]
            self._step_keys = [*keys, "diverged"]
            # The other privileges describe a step only after it has been taken.
            self._reset_keys = _PRIVILEGED_KEYS["context"] if "context" in privileges else ()

    def build_reset_info(self, next_regime: Regime) -> dict[str, Any]:
        return _select_keys(_describe_regimes(next_regime, next_regime), self._reset_keys)

    def build_step_info(self, step: Step, next_regime: Regime) -> dict[str, Any]:
        info = {**step.diagnostics, **_describe_regimes(step.regime, next_regime)}
        info["diverged"] = step.diverged
        return _select_keys(info, self._step_keys)


def _describe_regimes(regime: Regime, next_regime: Regime) -> dict[str, Any]:
    hint = regime.context | regime.hint
    return regime._asdict() | {"hint": hint, "next_features": next_regime.features}


def _select_keys(info: dict[str, Any], keys: Collection[str] | None) -> dict[str, Any]:
    return info if keys is None else {key: info[key] for key in keys}
