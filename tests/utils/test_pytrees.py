from typing import NamedTuple

import jax
import numpy as np

from nsbench.utils import pytrees


@pytrees.declare_format_1_fields(compensation="lost")
class Accumulator(NamedTuple):
    total: np.ndarray
    compensation: np.ndarray


@pytrees.declare_format_1_fields(accumulators="sums")
class State(NamedTuple):
    accumulators: dict
    compensation: np.ndarray


SHAPES = State({"a": Accumulator(np.zeros(1), np.zeros(2))}, np.zeros(3))


def test_from_arrays_reads_fields_under_their_format_1_names():
    stored = {"sums.a.total": np.ones(1), "sums.a.lost": np.ones(2), "compensation": np.ones(3)}
    assert pytrees.match_shapes(stored, SHAPES)
    assert pytrees.from_arrays(stored, SHAPES).accumulators["a"].compensation.tolist() == [1, 1]


def test_from_arrays_inverts_to_arrays_under_the_present_names():
    np.testing.assert_equal(pytrees.from_arrays(pytrees.to_arrays(SHAPES), SHAPES), SHAPES)


def test_match_shapes_compares_the_shapes_of_key_arrays():
    def get_key_shapes(count):
        return {"keys": jax.eval_shape(lambda: jax.random.split(jax.random.key(0), count))}

    arrays = {"keys": np.zeros((3, 2), np.uint32)}
    assert pytrees.match_shapes(arrays, get_key_shapes(3))
    assert not pytrees.match_shapes(arrays, get_key_shapes(4))
