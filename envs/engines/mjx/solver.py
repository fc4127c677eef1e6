"""Newton's method for MuJoCo's constraint problem, with a line search that has no loop.

With a pyramidal friction cone, the acceleration a minimizes a convex, piecewise quadratic cost
whose gradient is M a - qfrc_smooth - Jᵀ f. Row i has the residual r_i = J_i a - aref_i and the
force f_i = -D_i clip(r_i, min_residual_i, max_residual_i). It is active while r_i is not clipped.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.engines.mjx.quiet_import import mjx
from nsbench.envs.engines.mjx.small_linalg import apply_transpose, solve_augmented

MAX_ROW_COUNT = 1024  # The line search costs O(rows²).
# Below these limits a model requests a truncated search, whose result depends on its details.
_MIN_EXACT_LINE_SEARCH_ITERATIONS = 10
_MIN_CONVERGED_ITERATIONS = 20
# A row's D over the inertia along it. Above it, as at low friction, the last step is repeated.
_MAX_STIFFNESS_RATIO = 300


class Breakpoints(NamedTuple):
    """The residuals at which rows become active or inactive.

    Attributes:
      residual: [n] the row's residual at each breakpoint.
      curvature_change: [n] the change of the cost's curvature along the row, as its residual rises
        past the breakpoint.
    """

    residual: jax.Array | np.ndarray
    curvature_change: jax.Array


def supports_model(model: mjx.Model, data: mjx.Data) -> bool:
    """Returns whether `solve_constraints` computes what MJX's solver computes for `model`."""
    converges = model.opt.iterations >= _MIN_CONVERGED_ITERATIONS  # To one minimum, by any method.
    return bool(
        (converges or model.opt.solver == mjx.SolverType.NEWTON)
        and model.opt.cone == mjx.ConeType.PYRAMIDAL
        and model.opt.ls_iterations >= _MIN_EXACT_LINE_SEARCH_ITERATIONS
        and not model._impl.ncap  # Capstan friction couples its rows.
        and not mjx.is_sparse(model)
        and len(data._impl.efc_D) <= MAX_ROW_COUNT
    )


def solve_constraints(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Fills `qacc`, `qfrc_constraint` and `efc_force`, as `mjx.solve` does."""
    jacobian, mass_matrix, stiffness = data._impl.efc_J, data._impl.M, data._impl.efc_D
    # The rows are ordered: equalities, friction losses, and then limits and contacts.
    row_count, equality_count = len(stiffness), data._impl.ne
    friction_rows = slice(equality_count, equality_count + data._impl.nf)
    half_widths = data._impl.efc_frictionloss[friction_rows] / stiffness[friction_rows]
    unbounded = np.full(equality_count, np.inf)
    unilateral = np.zeros(row_count - friction_rows.stop)
    min_residual = jnp.concatenate([-unbounded, -half_widths, unilateral - np.inf])
    max_residual = jnp.concatenate([unbounded, half_widths, unilateral])

    def select_breakpoints(at_min: jax.Array, at_max: jax.Array) -> jax.Array:
        return jnp.concatenate([at_min[friction_rows], at_max[equality_count:]])

    breakpoints = Breakpoints(
        select_breakpoints(min_residual, max_residual), select_breakpoints(stiffness, -stiffness)
    )
    tolerance = model.opt.tolerance * model.stat.meaninertia * model.nv  # As MuJoCo scales it.
    must_converge = model.opt.iterations >= _MIN_CONVERGED_ITERATIONS
    stiffness_ratios = stiffness * jnp.sum(jacobian**2 / jnp.diag(mass_matrix), axis=1)
    is_ill_conditioned = jnp.max(stiffness_ratios) > _MAX_STIFFNESS_RATIO

    def compute_residual(qacc: jax.Array) -> jax.Array:
        return jnp.sum(jacobian * qacc, axis=1) - data._impl.efc_aref

    def compute_force(residual: jax.Array) -> jax.Array:
        return -stiffness * jnp.clip(residual, min_residual, max_residual)

    def compute_cost(qacc: jax.Array) -> jax.Array:
        residual = compute_residual(qacc)
        clipped = jnp.clip(residual, min_residual, max_residual)
        constraint_cost = compute_force(residual) * (clipped / 2 - residual)
        deviation = qacc - data.qacc_smooth
        return jnp.sum(constraint_cost) + jnp.sum(deviation[:, None] * mass_matrix * deviation) / 2

    def take_newton_step(carry: tuple) -> tuple:
        qacc, iteration, _, is_refining = carry
        residual = compute_residual(qacc)
        is_active = (min_residual <= residual) & (residual < max_residual)
        # [Hessian | -gradient], with one reduction over the rows.
        weighted = jnp.where(is_active, stiffness, 0)[:, None] * jacobian
        weighted = jnp.column_stack([weighted, compute_force(residual)])
        smooth_force = data.qfrc_smooth - jnp.sum(mass_matrix * qacc, axis=1)
        system = jnp.column_stack([mass_matrix, smooth_force])
        system += apply_transpose(jacobian, weighted)
        direction = solve_augmented(system)
        curvature = jnp.sum(direction * system[:, -1])
        rate = jnp.sum(jacobian * direction, axis=1)
        residual, rate = select_breakpoints(residual, residual), select_breakpoints(rate, rate)
        step_length, crossed = search_line(breakpoints, residual, rate, curvature)
        # A step that crosses no breakpoint ends at the minimum, up to its rounding error.
        is_refining = ~crossed & is_ill_conditioned & ~is_refining
        is_running = (crossed | is_refining) & (curvature > tolerance)
        is_running &= iteration + 1 < model.opt.iterations
        return qacc + step_length * direction, iteration + 1, is_running, is_refining

    start = data.qacc_warmstart
    if model.opt.disableflags & mjx.DisableBit.WARMSTART:
        start = data.qacc_smooth
    elif not must_converge:
        # MuJoCo's rule. A converged solver gains less from it than `qacc_smooth` costs.
        is_warm_cheaper = compute_cost(start) < compute_cost(data.qacc_smooth)
        start = jnp.where(is_warm_cheaper, start, data.qacc_smooth)
    carry = start, jnp.int32(0), jnp.array(model.opt.iterations > 0), jnp.array(False)
    qacc = jax.lax.while_loop(lambda carry: carry[2], take_newton_step, carry)[0]
    force = compute_force(compute_residual(qacc))
    qfrc_constraint = jnp.sum(jacobian * force[:, None], axis=0)
    if must_converge:  # At the minimum these are equal, but the error of Jᵀ f grows with D.
        unbalanced = jnp.sum(mass_matrix * qacc, axis=1) - data.qfrc_smooth
        qfrc_constraint = jnp.where(is_ill_conditioned, unbalanced, qfrc_constraint)
    return data.tree_replace(
        {"qacc": qacc, "qfrc_constraint": qfrc_constraint, "_impl.efc_force": force}
    )


def search_line(
    breakpoints: Breakpoints, residual: jax.Array, rate: jax.Array, curvature: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Finds the exact minimum along a Newton direction.

    The cost's derivative is piecewise linear and increasing in the step length t. It starts as
    `curvature` · (t - 1), and its slope changes at each breakpoint. The last breakpoint at which it
    is negative starts the piece that holds the root.

    Args:
      breakpoints: [n] where a row becomes active or inactive.
      residual: [n] the residual of each breakpoint's row at t = 0.
      rate: [n] its derivative by t.
      curvature: the cost's second derivative at t = 0.

    Returns:
      The step length, and whether it crosses a breakpoint.
    """
    is_ahead = jnp.where(residual >= breakpoints.residual, rate < 0, rate > 0)
    lengths = jnp.where(is_ahead, (breakpoints.residual - residual) / rate, 0)
    slope_changes = jnp.where(is_ahead, breakpoints.curvature_change * rate * jnp.abs(rate), 0)
    distances = jnp.maximum(lengths - lengths[:, None], 0)
    derivatives = curvature * (lengths - 1) + apply_transpose(distances, slope_changes)
    last_crossed = jnp.max(jnp.where(is_ahead & (derivatives < 0), lengths, -1), initial=-1)
    is_crossed = lengths <= last_crossed
    intercept = curvature + jnp.sum(slope_changes * lengths, where=is_crossed)
    root = intercept / (curvature + jnp.sum(slope_changes, where=is_crossed))
    crossed = last_crossed >= 0
    return jnp.where(crossed, root, 1), crossed
