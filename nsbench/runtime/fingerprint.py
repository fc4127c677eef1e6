"""Hashes what a traced program computes, independently of its source code's location.

Only the program that started a run may resume it, so that two algorithms never mix in one curve.
Each value is hashed from the operation that produces it and its operands. Comments, variable names,
dead code and the order of independent lines therefore do not count. A user's host callback counts
by `hash_callback`.
"""

import hashlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from nsbench.environment import Environment
from nsbench.runtime.callback_hash import hash_callback
from nsbench.runtime.compilation import TracedFunction
from nsbench.utils.pytrees import is_key

_NAMING_PARAMETERS = {"name", "debug_info", "callback"}  # These only name Python functions.


def compute_fingerprint(*values: Any) -> str:
    """Returns a hash of `values`: jaxprs, plain values and nested lists or tuples of them."""
    jaxpr_hashes: dict[int, str] = {}

    def hash_value(value: Any) -> str:
        if hasattr(value, "eqns"):
            if id(value) not in jaxpr_hashes:
                jaxpr_hashes[id(value)] = hash_jaxpr(value)
            return jaxpr_hashes[id(value)]
        if isinstance(value, tuple | list):
            return _hash_strings(*map(hash_value, value))
        return "" if callable(value) else re.sub(r"0x[0-9a-f]+", "", repr(value))

    def hash_jaxpr(closed: Any) -> str:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        hashes = {var: f"{i}:{var.aval.str_short()}" for i, var in enumerate(inputs)}
        hashes |= {var: _hash_array(c) for var, c in zip(jaxpr.constvars, consts, strict=False)}

        def hash_atom(atom: Any) -> str:
            return _hash_array(atom.val) if isinstance(atom, Literal) else hashes[atom]

        for eqn in jaxpr.eqns:
            names = sorted(eqn.params.keys() - _NAMING_PARAMETERS)
            params = [name + hash_value(eqn.params[name]) for name in names]
            if callback_hash := _hash_user_callback(eqn):
                params.append(callback_hash)
            eqn_hash = _hash_strings(eqn.primitive.name, *params, *map(hash_atom, eqn.invars))
            hashes |= {var: f"{eqn_hash}.{i}" for i, var in enumerate(eqn.outvars)}
        return _hash_strings(*map(hash_atom, jaxpr.outvars))

    return hash_value(values)


def trace_first_step(env: Environment, platform: str) -> ClosedJaxpr:
    """Returns the closed jaxpr of `env.init` followed by `env.step`."""
    action = jax.ShapeDtypeStruct((), np.int32)
    if not env.spec.discrete:
        action = jax.ShapeDtypeStruct((env.spec.action_size,), np.float32)

    def take_first_step(seed: jax.Array, action: jax.Array) -> Any:
        return env.step(env.init(jax.random.key(seed))[0], action)

    return TracedFunction(take_first_step, platform, np.uint32(0), action).jaxpr


def has_user_callback(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Returns whether `jaxpr` or a nested one calls Python that nsbench does not define."""
    return any(
        _hash_user_callback(eqn) or any(map(has_user_callback, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _hash_user_callback(eqn: JaxprEqn) -> str:
    return hash_callback(eqn.params["callback"]) if "callback" in eqn.params else ""


def _hash_array(value: Any) -> str:
    if isinstance(value, jax.Array) and is_key(value):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


def _hash_strings(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
