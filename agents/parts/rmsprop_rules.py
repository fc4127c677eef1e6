"""AVG's optimizers as update rules."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from nsbench.agents.common.optimizers import (
    FactoredMoments,
    FactoredRMSProp,
    RMSProp,
    RMSPropState,
)
from nsbench.agents.parts.layers import require_dense_layers, transpose_kernels
from nsbench.agents.parts.update_rules import (
    UPDATE_RULES,
    NetworkRole,
    UpdateRule,
    UpdateStep,
    clear_second_moments,
    zero_entries,
)
from nsbench.errors import UsageError
from nsbench.settings import Settings


class RMSPropTraceState(NamedTuple):
    trace: optax.Updates
    optimizer: RMSPropState


@UPDATE_RULES.register("rmsprop")
class RMSPropRule(UpdateRule):
    """AVG's: Adam with β = (0, 0.999), on the loss gradient or, with a trace z, on -δz."""

    accepts_any_layout = True

    def init(self, params: optax.Params) -> RMSPropState | RMSPropTraceState:
        state = RMSProp().init(params)
        return RMSPropTraceState(super().init(params), state) if self.role.has_trace else state

    def apply(self, state: Any, params: optax.Params, step: UpdateStep) -> tuple[Any, optax.Params]:
        optimizer = RMSProp(self.role.is_sparse)
        if not self.role.has_trace:
            params, state = optimizer.update(params, step.loss_gradient, state, step.step_size)
            return state, params
        trace = step.update_trace(state.trace)
        gradient = optax.tree.scale(-step.td_error, trace)
        params, moments = optimizer.update(params, gradient, state.optimizer, step.step_size)
        return RMSPropTraceState(trace, moments), params

    def clear_entries(self, state: Any, mask: Any) -> Any:
        def clear_moments(moments: RMSPropState) -> RMSPropState:
            return moments._replace(squares=clear_second_moments(moments.squares, mask))

        if not self.role.has_trace:
            return clear_moments(state)
        return RMSPropTraceState(zero_entries(state.trace, mask), clear_moments(state.optimizer))


@UPDATE_RULES.register("factored_rmsprop")
class FactoredRMSPropRule(UpdateRule):
    """`rmsprop` with second moments per row and column, as in Adafactor. It is only for AVG."""

    accepts_any_layout = True

    def __init__(self, role: NetworkRole, settings: Settings | None = None) -> None:
        if role.has_trace:
            raise UsageError("update_rule=factored_rmsprop does not support eligibility traces.")
        super().__init__(role, settings)

    def init(self, params: Any) -> RMSPropState:
        require_dense_layers("factored_rmsprop", params)
        return FactoredRMSProp().init(params)

    def apply(self, state: Any, params: Any, step: UpdateStep) -> tuple[Any, optax.Params]:
        require_dense_layers("factored_rmsprop", params, step.factors or {})
        optimizer = FactoredRMSProp(self.role.is_sparse)
        params, state = optimizer.update(
            params, step.loss_gradient, state, step.step_size, step.factors
        )
        return state, params

    def clear_entries(self, state: RMSPropState, mask: Any) -> RMSPropState:
        masks = {
            name: FactoredMoments(jnp.all(layer["kernel"], axis=1), layer["bias"], layer["bias"])
            for name, layer in transpose_kernels(mask, mask)["params"].items()
        }
        return state._replace(squares=clear_second_moments(state.squares, masks))
