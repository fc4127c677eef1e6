"""The linear readout of the context from an agent's belief. docs/metrics.md has the definition."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_FOLD_COUNT = 5
_MIN_ROWS = 2 * _FOLD_COUNT
_MAX_LEVERAGE = 0.9  # The largest fraction of any target direction that one fold may contain.
_RANK_TOLERANCE = 1e-4  # Relative to the largest singular value of the standardized targets.
_RIDGE = 1e-6  # Relative to a belief entry's variance. It only regularizes copies and constants.
_MIN_MEAN_CROSSINGS = 10

Context = Mapping[str, np.ndarray]


def compute_readout(belief: np.ndarray, context: Context, encodings: Sequence[Any]) -> float:
    """Returns the larger R² for the encoded and the raw context, or NaN if the data give none.

    Args:
      belief: [steps, entries], in chronological order.
      context: a column [steps] for each entry of the context.
      encodings: `Manifest.features`.
    """
    if not belief.shape[1] or not context:
        return math.nan
    encoded, raw = (compute_r2(belief, encode_context(context, x)) for x in (encodings, ()))
    return float(np.fmax(encoded, raw))


def compute_r2(belief: np.ndarray, targets: np.ndarray) -> float:
    """Returns the cross-validated R² of a linear map from [steps, m] to [steps, n].

    It is the mean over the targets that vary, or NaN if none does on the steps that can be scored.
    """
    is_finite = np.isfinite(belief).all(axis=1)
    inputs, targets = belief[is_finite].astype(float), targets[is_finite].astype(float)
    if len(inputs) < _MIN_ROWS:
        return math.nan
    folds = list(_split_folds(_standardize_columns(targets)))
    scored = np.concatenate([np.zeros(0, int), *folds])
    if len(scored) < _MIN_ROWS or not (varies := np.ptp(targets[scored], axis=0) > 0).any():
        return math.nan
    inputs = np.column_stack([_standardize_columns(inputs), np.ones(len(inputs))])
    targets = _standardize_columns(targets[:, varies])
    gram = inputs.T @ inputs + _RIDGE * len(inputs) * np.eye(inputs.shape[1])
    cross, squared_error = inputs.T @ targets, np.zeros(targets.shape[1])
    for fold in folds:
        x, y = inputs[fold], targets[fold]
        weights = np.linalg.solve(gram - x.T @ x, cross - x.T @ y)
        squared_error += np.sum((x @ weights - y) ** 2, axis=0)
    return float(1 - np.mean(squared_error / len(scored) / targets[scored].var(axis=0)))


def encode_context(context: Context, encodings: Sequence[Any]) -> np.ndarray:
    """Returns [steps, n]: the context as an oracle receives it, apart from scales.

    Entries that `encodings` do not name remain raw.
    """
    remaining, columns = dict(context), []
    for kind, names, table in encodings:
        keys = [k for n in names for k in remaining if re.fullmatch(rf"{re.escape(n)}(_\d+)?", k)]
        if kind == "scaled" or len(keys) != len(table[0]):
            continue
        values = np.column_stack([remaining.pop(key) for key in keys])
        if kind == "angle":
            columns += [np.cos(values), np.sin(values)]
        else:
            columns += [(values == np.array(row, np.float32)).all(axis=1) for row in table]
    return np.nan_to_num(np.column_stack([*columns, *remaining.values()]), posinf=0)


def is_representative(window: Context, segments: Context, encodings: Sequence[Any]) -> bool:
    """Returns whether the consecutive steps of `window` cover the run's regimes repeatedly.

    Args:
      window: the context on each step of the window.
      segments: the mean context of each segment of the run.
      encodings: `Manifest.features`.
    """
    targets = encode_context(window, encodings).astype(float)
    if not len(targets):
        return False
    required = np.ptp(targets, axis=0) > 0
    if segments.keys() == window.keys():
        required |= (np.diff(encode_context(segments, encodings), axis=0) != 0).any(axis=0)
    crossing_counts = np.diff(targets > targets.mean(axis=0), axis=0).sum(axis=0)
    return bool((crossing_counts[required] >= _MIN_MEAN_CROSSINGS).all())


def _split_folds(targets: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the row indices of contiguous folds, because adjacent steps are correlated.

    No map can predict a regime that occurs only in the held-out fold. Such a fold is halved until
    the other rows cover its regimes, and a single row that they do not cover is not scored.
    """
    design = np.column_stack([targets, np.ones(len(targets))])
    basis, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    basis = basis[:, singular_values > _RANK_TOLERANCE * singular_values[0]]
    pending = np.array_split(np.arange(len(targets)), _FOLD_COUNT)
    while pending:
        fold = pending.pop()
        if np.linalg.eigvalsh(basis[fold].T @ basis[fold])[-1] <= _MAX_LEVERAGE:
            yield fold
        elif len(fold) > 1:
            pending += np.array_split(fold, 2)


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    scales = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), np.inf)
    return np.asarray((columns - columns.mean(axis=0)) / scales)
