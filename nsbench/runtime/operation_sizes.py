"""The size of the largest product or reduction in a jaxpr, which selects its CPU kernels."""

import math
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params


def get_max_operation_size(jaxpr: Jaxpr | ClosedJaxpr) -> int:
    """Returns the maximum number of terms in one product, convolution or reduction of `jaxpr`."""
    sizes = [0]
    for eqn in jaxpr.eqns:
        sizes += [_count_terms(eqn), *map(get_max_operation_size, jaxprs_in_params(eqn.params))]
    return max(sizes)


def _count_terms(eqn: Any) -> int:
    name = eqn.primitive.name
    if name == "dot_general":
        (contracted_axes, _), _ = eqn.params["dimension_numbers"]
        terms_per_entry = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted_axes)
        return int(eqn.outvars[0].aval.size * terms_per_entry)
    if name == "conv_general_dilated":
        kernel, output_axis = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec[0]
        return int(eqn.outvars[0].aval.size * kernel.size // max(kernel.shape[output_axis], 1))
    return int(eqn.invars[0].aval.size) if name.startswith("reduce_") else 0
