"""Builds a learner's parts from its settings, and applies them to its actor and its critic."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.agents.parts.conditioning import CONDITIONINGS, Conditioning
from nsbench.agents.parts.layers import (
    Layer,
    Layers,
    get_stored_layers,
    replace_stored_layers,
    transpose_kernels,
)
from nsbench.agents.parts.module import ForwardPass, LearnerModule, NetworkInputs
from nsbench.agents.parts.networks import NETWORKS
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep
from nsbench.agents.parts.update_rules import UPDATE_RULES, NetworkRole, UpdateStep
from nsbench.errors import UsageError
from nsbench.utils.control_flow import serialize_on_cpu
from nsbench.utils.pytrees import get_named_leaves
from nsbench.utils.random_keys import KEY_OFFSET

# The restart wrapper derives its own streams from the same keys, with the first few offsets.
_CONDITIONING_KEY, _KERNEL_KEY, _TRANSFORM_KEY = range(KEY_OFFSET + 16, KEY_OFFSET + 19)


class NetworkSpec(NamedTuple):
    """What a learner requires of its actor or its critic."""

    input_size: int  # Without the inputs that the conditioning adds.
    output_sizes: Mapping[str, int]  # By the name of each output layer.
    has_trace: bool


class TrainedNetwork(NamedTuple):
    """The state that an update of one network changes."""

    params: Any
    update_rule: Any
    transforms: Mapping[str, Any]  # By the name of each transformation.


class LearnerParts:
    """The parts that a learner's settings select.

    Args:
      settings: has the fields `width`, `network`, `update_rule`, `conditioning` and `transforms`.
      context_size: the length of the context. With 0, the conditioning is the identity.
      specs: the specs of the networks "actor" and "critic".
    """

    def __init__(self, settings: Any, context_size: int, specs: Mapping[str, NetworkSpec]) -> None:
        self.settings, self._specs = settings, specs
        (choice,) = settings.network.entries
        self.network = NETWORKS[choice.name](settings.width, choice.settings)
        (choice,), sizes = settings.conditioning.entries, self.network.hidden_sizes
        self.conditioning = Conditioning(0, sizes)
        if context_size:
            self.conditioning = CONDITIONINGS[choice.name](context_size, sizes, choice.settings)
        (choice,), is_sparse = settings.update_rule.entries, self.conditioning.masks_units
        hidden_layers = self.get_module("actor").get_layer_names().hidden
        roles = [NetworkRole(k, x.has_trace, is_sparse, hidden_layers) for k, x in specs.items()]
        self._rules = {x.network: UPDATE_RULES[choice.name](x, choice.settings) for x in roles}
        choices = settings.transforms.entries
        self._transforms = {x.name: TRANSFORMS[x.name](x.settings) for x in choices}

    def bind_settings(self, settings: Any) -> Self:
        """Returns a copy whose parts have the traced floats of the learner's `settings`."""
        parts = copy.copy(self)
        parts.settings = settings
        parts.network = self.network.bind_settings(settings.network.entries[0].settings)
        conditioning_settings = settings.conditioning.entries[0].settings
        parts.conditioning = self.conditioning.bind_settings(conditioning_settings)
        rule_settings = settings.update_rule.entries[0].settings
        parts._rules = {name: x.bind_settings(rule_settings) for name, x in self._rules.items()}
        parts._transforms = {
            choice.name: self._transforms[choice.name].bind_settings(choice.settings)
            for choice in settings.transforms.entries
        }
        return parts

    def get_module(self, name: str) -> LearnerModule:
        """Returns the Flax module of the network `name`."""
        output_sizes = tuple(self._specs[name].output_sizes.items())
        return LearnerModule(name, self.network, self.conditioning, output_sizes)

    def get_layers(self, name: str, params: Any) -> Layers:
        """Returns the layers of the network `name`, from its `params` or from their gradient."""
        return self.get_module(name).get_layer_names().get_layers(params)

    def make_inputs(self, conditioning: Any, context: jax.Array, *x: jax.Array) -> NetworkInputs:
        """Joins the vectors `x` and the context, given the state of the `conditioning`."""
        context_inputs = self.conditioning.get_inputs(conditioning, context)
        encoding = self.conditioning.encode_context(conditioning, context)
        return NetworkInputs(jnp.concatenate([*x, context_inputs]), encoding)

    def init_conditioning(self, key: jax.Array) -> Any:
        """Returns the conditioning's initial state, given the key of `Agent.init`."""
        return self.conditioning.init(jax.random.fold_in(key, _CONDITIONING_KEY))

    def init_params(self, keys: Mapping[str, jax.Array], conditioning: Any) -> dict[str, Any]:
        """Returns the Flax variables of each network, given a key for each by name."""
        params, context = {}, jnp.zeros(self.conditioning.context_size, jnp.float32)
        for name, spec in self._specs.items():
            shapes = jax.eval_shape(
                self.make_inputs, conditioning, context, jnp.zeros(spec.input_size)
            )
            inputs = jax.tree.map(jnp.zeros_like, shapes)
            params[name] = self.get_module(name).init(keys[name], inputs)

        public = transpose_kernels(params, params)  # Its dicts are copies.
        layers = []
        for name in self._specs:
            names = self.get_module(name).get_layer_names()
            layers += [public[name]["params"][x] for x in (*names.hidden, *names.outputs)]
        kernels = tuple(layer["kernel"] for layer in layers)
        key = jax.random.fold_in(keys["actor"], _KERNEL_KEY)
        if (adjusted := self.network.adjust_kernels(key, kernels)) is kernels:
            return params
        for layer, kernel in zip(layers, adjusted, strict=True):
            layer["kernel"] = kernel
        return transpose_kernels(params, public)

    def init_network(self, name: str, key: jax.Array, params: Any) -> TrainedNetwork:
        """Returns the initial state of the network `name`, given the key of `Agent.init`."""
        layers, keys = self.get_layers(name, params), self._split_transform_keys(name, key)
        transforms = {
            x: transform.init(keys[x], layers) for x, transform in self._transforms.items()
        }
        rule_state = self._rules[name].init(self._convert_layout(name, params, params))
        return TrainedNetwork(params, rule_state, transforms)

    def update_network(
        self,
        name: str,
        state: TrainedNetwork,
        step: UpdateStep,
        forward_pass: ForwardPass,
        conditioning: Any,
        key: jax.Array,
    ) -> TrainedNetwork:
        """Applies the update rule and then the transformations.

        Args:
          name: "actor" or "critic".
          state: the network's state.
          step: the learner's gradients and step size, in the stored layout.
          forward_pass: the one from which the gradients were computed.
          conditioning: the state of the conditioning.
          key: the key of `Agent.update`.

        Returns:
          The network's new state.
        """
        gradients, inputs = get_stored_layers(step.loss_gradient), forward_pass.layer_inputs
        step = step._replace(factors={k: (x, gradients[k]["bias"]) for k, x in inputs.items()})
        rule, step = self._rules[name], self._condition_step(name, step, conditioning)

        def convert_layout(tree: Any) -> Any:
            return self._convert_layout(name, state.params, tree)

        rule_step = step._replace(
            gradient=convert_layout(step.gradient), loss_gradient=convert_layout(step.loss_gradient)
        )
        rule_state, params = rule.apply(state.update_rule, convert_layout(state.params), rule_step)
        if get_named_leaves(params).keys() != get_named_leaves(state.params).keys():
            raise UsageError(f"{type(rule).__name__}.apply must return (state, params).")
        params = convert_layout(params)
        if not self._transforms:
            return TrainedNetwork(params, rule_state, {})

        names, transforms = self.get_module(name).get_layer_names(), {}
        network_step = NetworkStep(
            network=name,
            layers=names.get_layers(params),
            old_layers=names.get_layers(state.params),
            gradient=names.get_layers(step.loss_gradient),
            activations=forward_pass.activations,
            step_size=step.step_size,
            key=key,
            init_layers=lambda key: self._init_layers(name, key, conditioning),
        )
        for label, transform_key in self._split_transform_keys(name, key).items():
            transforms[label], network_step = self._apply_transform(
                label, state.transforms[label], network_step._replace(key=transform_key)
            )
        if (cleared := network_step.get_cleared_weights()) is not None:
            mask = jax.tree.map(lambda x: jnp.zeros(x.shape, bool), params)
            mask = convert_layout(names.replace_layers(mask, cleared))
            rule_state = rule.clear_entries(rule_state, mask)
        params = names.replace_layers(params, network_step.layers)
        return TrainedNetwork(params, rule_state, transforms)

    def _apply_transform(self, label: str, state: Any, step: NetworkStep) -> tuple[Any, Any]:
        """Applies the transformation `label`, and validates its result."""
        result = self._transforms[label].apply(state, step)
        if not (isinstance(result, tuple) and isinstance(result[-1], NetworkStep)):
            raise UsageError(f"the transformation {label} must return (state, step) from apply.")
        state, new_step = result
        expected, shapes = (
            [(jnp.shape(kernel), jnp.shape(bias)) for kernel, bias in x.layers]
            for x in (step, new_step)
        )
        if shapes != expected:
            raise UsageError(
                f"the transformation {label} must keep the layers' shapes {expected}, got {shapes}."
            )
        return state, new_step._replace(layers=tuple(Layer(*x) for x in new_step.layers))

    def _condition_step(self, name: str, step: UpdateStep, conditioning: Any) -> UpdateStep:
        """Applies the conditioning to the step size and to the gradients of the output biases."""

        def adjust_gradient(gradient: Any) -> Any:
            layers, changes = get_stored_layers(gradient), {}
            for output in self._specs[name].output_sizes:
                bias = self.conditioning.adjust_output_gradient(
                    conditioning, layers[output]["bias"]
                )
                changes[output] = layers[output] | {"bias": bias}
            return replace_stored_layers(gradient, changes)

        step = step._replace(
            gradient=adjust_gradient(step.gradient),
            loss_gradient=adjust_gradient(step.loss_gradient),
        )
        if (scale := self.conditioning.get_step_scale(conditioning)) is None:
            # The product is in the program hash of stored runs.
            return step._replace(step_size=1 * step.step_size)
        return step._replace(
            step_size=scale * step.step_size, inverse_step_size=step.inverse_step_size / scale
        )

    def _convert_layout(self, name: str, params: Any, tree: Any) -> Any:
        """Converts `tree` from the stored layout of `params` to the update rule's, or back."""
        return tree if self._rules[name].accepts_any_layout else transpose_kernels(params, tree)

    def _init_layers(self, name: str, key: jax.Array, conditioning: Any) -> Layers:
        """Returns a new initialization of the network `name`."""

        def init_layers(key: jax.Array, settings: Any, conditioning: Any) -> Layers:
            keys = dict(zip(self._specs, jax.random.split(key), strict=True))
            parts = self.bind_settings(settings)
            return parts.get_layers(name, parts.init_params(keys, conditioning)[name])

        # A function with a custom batching rule must not close over a traced value.
        return serialize_on_cpu(init_layers)(key, self.settings, conditioning)

    def _split_transform_keys(self, name: str, key: jax.Array) -> dict[str, jax.Array]:
        """Returns a key for each transformation of the network `name`."""
        if not self._transforms:
            return {}
        key = jax.random.fold_in(key, _TRANSFORM_KEY + list(self._specs).index(name))
        keys = jax.random.split(key, len(self._transforms))
        return dict(zip(self._transforms, keys, strict=True))
