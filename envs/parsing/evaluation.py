"""Parses the keys of a scenario that define its evaluation contexts."""

from collections.abc import Mapping

import jax
import numpy as np

from nsbench.context_encoding import ContextEncoding
from nsbench.envs.factors.binding import Knob
from nsbench.envs.parsing.schedules import Table, flatten_table, get_tables
from nsbench.envs.schedules.evaluation import DEFAULT_CONTEXT_COUNT, EvaluationOptions
from nsbench.envs.schedules.timeline import Timeline
from nsbench.errors import UsageError
from nsbench.utils.validation import require_integer

EVALUATION_KEYS = ("eval_contexts", "held_out", "fixed_regime")
_MAX_CONTEXT_COUNT = 256


def parse_evaluation_options(definition: Table, timeline: Timeline) -> EvaluationOptions:
    """Validates the keys `eval_contexts` and `held_out`."""
    max_count = definition.get("eval_contexts", DEFAULT_CONTEXT_COUNT)
    max_count = require_integer("eval_contexts", max_count, 1, _MAX_CONTEXT_COUNT)
    if definition.get("held_out", []) == []:
        return EvaluationOptions(max_count)
    rows: list[dict[str, np.ndarray]] = []
    for index, table in enumerate(get_tables(definition, "held_out", "[{ mass = 2 }]")):
        label = f"held_out[{index}]"
        row = _parse_regime(label, flatten_table(label, table), timeline)
        if all(_is_listed(encoding, row) for encoding in timeline.codes):
            raise UsageError(f"{label} is not held out: the schedule can select it in training.")
        if any(all(np.array_equal(row[name], other[name]) for name in row) for other in rows):
            raise UsageError(f"{label} repeats an earlier regime of held_out.")
        rows.append(row)
    return EvaluationOptions(max_count, rows)


def _parse_regime(label: str, table: Table, timeline: Timeline) -> dict[str, np.ndarray]:
    """Returns a full context. An omitted entry keeps its constant value, or else is neutral."""
    if unknown := table.keys() - timeline.sizes.keys():
        entries = ", ".join(sorted(timeline.sizes)) or "none"
        raise UsageError(
            f"{label} sets {min(unknown)}, which is not an entry of the context (entries: "
            f"{entries}). To hold out a factor, first give its training value under [context]."
        )
    shapes = jax.eval_shape(lambda: timeline.context(timeline.init(jax.random.key(0))))
    constants = _get_constants(timeline)
    row = {}
    for binding in timeline.bindings:
        name, shape = binding.name, shapes[binding.name].shape
        if name in table:
            row[name] = _match_shape(label, binding, binding.parse(table[name]), shape)
        elif name in constants:
            row[name] = constants[name].reshape(shape)
        else:
            row[name] = _match_shape(label, binding, binding.neutral, shape)
    return {name: value.astype(np.float32) for name, value in row.items()}


def _match_shape(label: str, binding: Knob, value: np.ndarray, shape: tuple) -> np.ndarray:
    if value.ndim > len(shape):
        raise UsageError(f"{label}: {binding.name} must be a number, as it is in the context.")
    return binding.stack([value, np.zeros(shape)])[0]


def _get_constants(timeline: Timeline) -> dict[str, np.ndarray]:
    """Returns the flattened values of the entries that have only one value."""
    constants = {}
    for encoding in (x for x in timeline.codes if x.kind == "one_hot"):
        for name, values in timeline.split_table(encoding).items():
            if (values == values[0]).all():
                constants[name] = values[0]
    return constants


def _is_listed(encoding: ContextEncoding, row: Mapping[str, np.ndarray]) -> bool:
    values = np.concatenate([row[name].ravel() for name in encoding.names]).tolist()
    return encoding.kind == "one_hot" and values in encoding.table
