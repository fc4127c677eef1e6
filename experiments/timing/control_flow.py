"""Counts how often a traced program executes each loop body and each branch.

After `vmap`, a loop runs until its slowest seed has finished, so these are the batch's counts.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

# For each control-flow primitive, the parameter that holds its body or its branches.
_BODY_PARAMETERS = {"while": "body_jaxpr", "cond": "branches", "scan": "jaxpr"}


def label_control_flow(
    jaxpr: Any, counts: "collections.Counter[str] | None" = None
) -> Callable[..., Any]:
    """Returns `jaxpr` as a function of flat arguments, with a name scope on each loop and branch.

    The scopes are "control_flow_N", and appear in the metadata of the compiled HLO.

    Args:
      jaxpr: a closed jaxpr.
      counts: each execution of a body or a branch adds 1 to "control_flow_N.INDEX", if that is a
        key. The others get no callback, which would keep dead code from being removed.
    """
    scope_indices = itertools.count()

    def rewrite_jaxpr(closed: Any, label: str = "") -> Any:
        def evaluate_jaxpr(*arguments: Any) -> Any:
            if counts and label in counts:
                jax.debug.callback(lambda: counts.update([label]))
            equations = [rewrite_equation(equation) for equation in closed.jaxpr.eqns]
            effects = closed.effects.union(*(equation.effects for equation in equations))
            rewritten = closed.jaxpr.replace(eqns=equations, effects=effects)
            return jax.core.eval_jaxpr(rewritten, closed.consts, *arguments)

        return jax.make_jaxpr(evaluate_jaxpr)(*closed.in_avals)

    def rewrite_equation(equation: Any) -> Any:
        parameters, source = dict(equation.params), equation.source_info
        if counts is not None and equation.primitive.name == "dot_general":
            parameters["precision"] = None  # A GPU's setting makes a CPU 20 times slower.
        if name := _BODY_PARAMETERS.get(equation.primitive.name):
            scope = f"control_flow_{next(scope_indices)}"
            source = source.replace(name_stack=source.name_stack.extend(scope))
            if name == "branches":
                branches = enumerate(parameters[name])
                parameters[name] = tuple(rewrite_jaxpr(x, f"{scope}.{i}") for i, x in branches)
            else:
                parameters[name] = rewrite_jaxpr(parameters[name], f"{scope}.0")
        else:  # A call, such as that of a jitted function.
            for name in parameters.keys() & {"jaxpr", "call_jaxpr"}:
                if hasattr(parameters[name], "consts"):
                    parameters[name] = rewrite_jaxpr(parameters[name])
        return equation.replace(params=parameters, source_info=source)

    return jaxpr_as_fun(rewrite_jaxpr(jaxpr))
