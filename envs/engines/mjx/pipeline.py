"""MJX's `step` and `forward`, composed of MJX's stages and nsbench's replacements for some.

MJX has no hook for replacing a stage. So this module loads private instances of MJX's modules, and
connects those to each other. The imported modules, which a user's own MJX code calls, never change.
"""

import functools
import importlib.util
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nsbench.envs.engines.mjx import constraint_rows, contacts, dynamics, solver
from nsbench.envs.engines.mjx.quiet_import import constraint, derivative, mjx
from nsbench.envs.engines.mjx.small_linalg import MAX_UNROLLED_SIZE, solve_augmented


def _load_private_module(name: str, **replacements: object) -> types.ModuleType:
    """Returns a new instance of the module `name`, with `replacements` for some of its globals."""
    spec: Any = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if missing := replacements.keys() - vars(module).keys():
        raise ImportError(f"nsbench does not support this version of {name}: it lacks {missing}.")
    vars(module).update(replacements)
    return module


def _factor_matrix(matrix: jax.Array) -> tuple[jax.Array, bool]:
    """Replaces `cho_factor`. It leaves a small matrix unfactored, for `_solve_factored`."""
    if len(matrix) > MAX_UNROLLED_SIZE:
        return jax.scipy.linalg.cho_factor(matrix)
    return matrix, False


def _solve_factored(factored: tuple[jax.Array, bool], vector: jax.Array) -> jax.Array:
    if len(vector) > MAX_UNROLLED_SIZE:
        return jax.scipy.linalg.cho_solve(factored, vector)
    return solve_augmented(jnp.column_stack([factored[0], vector]))


def _run_line_search(
    condition: Callable[..., Any], body: Callable[..., Any], initial: Any, max_iterations: int
) -> Any:
    """Runs MJX's iterative line search until a float32 cost can show no further improvement.

    MJX's own loop is differentiable, and so runs all `max_iterations`. `condition` enforces that
    limit too.
    """

    def is_flat(point: Any) -> jax.Array:
        rounding = jnp.finfo(point.cost.dtype).eps * jnp.abs(point.cost)
        return point.deriv_0**2 <= rounding * point.deriv_1  # A Newton step gains half the ratio.

    return jax.lax.while_loop(
        lambda search: condition(search) & ~is_flat(search.lo) & ~is_flat(search.hi), body, initial
    )


def _solve_constraints(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    if solver.supports_model(model, data):
        return solver.solve_constraints(model, data)
    return _general_solver.solve(model, data)


def _compute_mass_matrix(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    return (mjx.crb if mjx.is_sparse(model) else dynamics.compute_mass_matrix)(model, data)


def _compute_velocity_derivative(model: mjx.Model, data: mjx.Data) -> jax.Array | None:
    """Returns MJX's `implicitfast` derivative without saturated actuators, as in the C engine."""
    if model.actuator_forcelimited.any():
        (low, high), force = model.actuator_forcerange.T, data.actuator_force
        is_saturated = (model.actuator_forcelimited & ((force <= low) | (force >= high)))[:, None]
        names = ("actuator_gainprm", "actuator_biasprm")
        model = model.replace(**{x: jnp.where(is_saturated, 0, getattr(model, x)) for x in names})
    return derivative.deriv_smooth_vel(model, data)


def _load_mjx_module(name: str, **replacements: object) -> types.ModuleType:
    return _load_private_module(f"mujoco.mjx._src.{name}", **replacements)


_linalg = types.SimpleNamespace(cho_factor=_factor_matrix, cho_solve=_solve_factored)
_jax = types.SimpleNamespace(**vars(jax) | {"scipy": types.SimpleNamespace(linalg=_linalg)})
_support = _load_mjx_module("support", jac=dynamics.compute_jacobians)
smooth = _load_mjx_module(
    "smooth",
    jax=_jax,
    support=_support,
    kinematics=dynamics.compute_poses,
    com_pos=dynamics.compute_centers_of_mass,
    crb=_compute_mass_matrix,
    com_vel=dynamics.compute_velocities,
    rne=dynamics.compute_bias_forces,
)
_constraint = _load_mjx_module(
    "constraint",
    support=_support,
    _Efc=constraint._Efc,
    _efc_limit_slide_hinge=constraint_rows.build_limit_rows,
    _efc_contact_pyramidal=constraint_rows.build_pyramid_rows,
)
_general_solver = _load_mjx_module(
    "solver", jax=_jax, smooth=smooth, _while_loop_scan=_run_line_search
)
_collision = _load_mjx_module("collision_driver")
_collision._COLLISION_FUNC.update(contacts.COLLIDERS)
_stages = {
    "jax": _jax,
    "support": _support,
    "smooth": smooth,
    "passive": _load_mjx_module("passive", support=_support),
    "constraint": _constraint,
    "derivative": types.SimpleNamespace(deriv_smooth_vel=_compute_velocity_derivative),
    "solver": types.SimpleNamespace(solve=_solve_constraints),
}

_forward = _load_mjx_module("forward", **_stages, collision_driver=_collision)
step, forward = _forward.step, _forward.forward


@functools.cache
def load_brax_pipeline() -> types.ModuleType:
    """Returns Brax's `mjx` pipeline on these stages. It keeps MJX's colliders, as Brax has them."""
    stages = _load_mjx_module("forward", **_stages)
    patched = types.SimpleNamespace(**vars(mjx) | {"step": stages.step, "forward": stages.forward})
    return _load_private_module("brax.mjx.pipeline", mjx=patched)
