"""The encoder's belief, for segments that are episodes, are known, or are inferred."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nsbench.agent import Transition
from nsbench.agents.common.networks import standardize_inputs
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.ppo.inference import Inference
from nsbench.agents.secbad import age_posterior
from nsbench.agents.secbad.age_posterior import Candidates
from nsbench.agents.secbad.hint_model import HintModel
from nsbench.agents.secbad.networks import EncoderInputs, Model, ModelParams
from nsbench.agents.secbad.settings import SeCBADSettings, VariBADSettings
from nsbench.agents.secbad.training import ELBOTrainer, InferenceExtras
from nsbench.environment import Diagnostics, Spec

_MAX_ALARM_AGE = 10


class Memory(NamedTuple):
    candidates: Candidates  # Each candidate's belief is a state of the GRU.
    episode_ended: Array


class HintMemory(NamedTuple):
    """The fields of `Memory`, and the statistics of the hints."""

    candidates: Candidates
    episode_ended: Array
    segment_hints: Moments  # [candidates] The hints since the start of each candidate's segment.
    hint_model: HintModel


class EpisodeInference(Inference):
    """Treats each episode as one segment."""

    candidate_count, uses_mixture = 1, False

    def __init__(self, spec: Spec, settings: VariBADSettings) -> None:
        self.spec, self.settings, self.belief_size = spec, settings, 2 * settings.latents
        self.network = Model(settings.latents, settings.recurrent, settings.decode_states)
        self.trainer: ELBOTrainer = ELBOTrainer(spec, settings, self.network)
        self.privileges |= {"hint"} if self.trainer.hint_size else set()

    def init(self, key: Array) -> ModelParams:
        inputs = EncoderInputs.make_zeros(self.spec)
        return ModelParams(
            params=self.network.init(key, inputs),
            moments=EncoderInputs(*(Moments.init(x.shape) for x in inputs)),
            beliefs=Moments.init((self.belief_size,)),
            hazard_counts=jnp.zeros((2, age_posterior.AGE_BIN_COUNT)),
        )

    def init_memory(self) -> Memory:
        prior = jnp.zeros(self.settings.recurrent)
        return Memory(age_posterior.init_candidates(prior, self.candidate_count), jnp.array(False))

    def step(
        self, settings: Any, model: ModelParams, memory: Memory, transition: Transition, key: Array
    ) -> tuple[Memory, Diagnostics]:
        inputs = EncoderInputs.from_step(self.spec, transition).standardize_with(model.moments)
        age = self._get_known_age(memory, transition)
        states = self._update_states(model, inputs, memory.candidates.belief * (age > 1))
        candidates = Candidates(age.reshape(1), memory.candidates.log_weight, states)
        return self._finish_step(model, candidates, transition)

    def get_belief(self, model: ModelParams, memory: Memory) -> Array:
        return standardize_inputs(model.beliefs, self._compute_belief(model, memory.candidates))

    def get_extras(self, previous_memory: Memory, diagnostics: Diagnostics) -> InferenceExtras:
        return InferenceExtras(None, diagnostics["belief"], diagnostics["believed_age"], None)

    def _get_known_age(self, memory: Memory, transition: Transition) -> Array:
        return jnp.where(memory.episode_ended, 0, memory.candidates.age) + 1

    def _update_states(self, model: ModelParams, inputs: EncoderInputs, states: Array) -> Array:
        embedded = self.network.apply(model.params, inputs, method=Model.embed_inputs)
        return self.network.apply(model.params, states, embedded, method=Model.update_state)

    def _finish_step(
        self, model: ModelParams, candidates: Candidates, transition: Transition
    ) -> tuple[Memory, Diagnostics]:
        memory = Memory(candidates, transition.terminated | transition.truncated)
        age = candidates.most_probable.age
        return memory, {"belief": self._compute_belief(model, candidates), "believed_age": age}

    def _compute_belief(self, model: ModelParams, candidates: Candidates) -> Array:
        """Returns the belief's means followed by its log variances."""
        candidates = candidates if self.uses_mixture else candidates.most_probable
        belief = self.network.apply(model.params, candidates.belief, method=Model.compute_belief)
        if self.uses_mixture:
            belief = belief.match_mixture(jnp.exp(candidates.log_weight))
        return jnp.concatenate(belief)


class KnownBoundaryInference(EpisodeInference):
    """Uses the true segment boundaries and counts segment lengths. It is only for pretraining."""

    privileges = frozenset({"regime"})

    def get_extras(self, previous_memory: Memory, diagnostics: Diagnostics) -> InferenceExtras:
        (age,) = previous_memory.candidates.age
        age_bin = age_posterior.get_age_bin(age, previous_memory.episode_ended)
        extras = super().get_extras(previous_memory, diagnostics)
        return extras._replace(age_bin=age_bin, count_weight=jnp.float32(age > 0))

    def _get_known_age(self, memory: Memory, transition: Transition) -> Array:
        assert transition.regime
        return transition.regime.age


class InferredBoundaryInference(EpisodeInference):
    """Maintains a posterior over the age of the current segment."""

    settings: SeCBADSettings

    def __init__(self, spec: Spec, settings: SeCBADSettings) -> None:
        super().__init__(spec, settings)
        self.candidate_count, self.uses_mixture = settings.candidates, settings.mixture

    def get_pretraining_inference(self) -> Inference:
        if self.settings.boundaries:
            return KnownBoundaryInference(self.spec, self.settings)
        return self

    def step(
        self, settings: Any, model: ModelParams, memory: Memory, transition: Transition, key: Array
    ) -> tuple[Memory, Diagnostics]:
        inputs = EncoderInputs.from_step(self.spec, transition).standardize_with(model.moments)
        noise = jax.random.normal(key, (settings.draws, 1, settings.latents))
        network = self.network.bind(model.params)

        def compute_log_likelihood(states: Array) -> Array:
            z = network.compute_belief(states).sample_context(noise)
            log_probs = network.compute_log_probs(z, inputs, settings.noise)
            return jax.nn.logsumexp(sum(log_probs.values()), axis=0)

        previous, prior = memory.candidates, jnp.zeros(settings.recurrent)
        hazard = _estimate_hazard(settings, model, memory)
        update_states = functools.partial(self._update_states, model, inputs)
        candidates = age_posterior.update_candidates(
            previous, prior, hazard, compute_log_likelihood, update_states
        )
        memory, diagnostics = self._finish_step(model, candidates, transition)
        age = diagnostics["believed_age"]
        return memory, {
            **diagnostics,
            "alarm": (age <= _MAX_ALARM_AGE) & (2 * age <= previous.most_probable.age),
            "candidate_age": candidates.age,
            "candidate_weight": jnp.exp(candidates.log_weight),
        }


class HintBoundaryInference(InferredBoundaryInference):
    """Computes the posterior over the age from the hints alone. It is only for pretraining."""

    privileges = frozenset({"hint"})

    def init_memory(self) -> Any:
        size = self.spec.hint_size
        hints = age_posterior.init_candidates(Moments.init((size,)), self.candidate_count).belief
        return HintMemory(*super().init_memory(), hints, HintModel.init(size))

    def step(
        self, settings: Any, model: ModelParams, memory: Any, transition: Transition, key: Array
    ) -> tuple[Any, Diagnostics]:
        inputs = EncoderInputs.from_step(self.spec, transition).standardize_with(model.moments)
        hint = transition.hint
        assert hint is not None
        hint_model = memory.hint_model.add_hint(hint)

        def compute_log_likelihood(beliefs: tuple[Array, Moments]) -> Array:
            return jax.vmap(hint_model.compute_log_likelihood, (0, None))(beliefs[1], hint)

        def update_beliefs(beliefs: tuple[Array, Moments]) -> tuple[Array, Moments]:
            segment_hints = jax.vmap(Moments.add, (0, None))(beliefs[1], hint)
            return self._update_states(model, inputs, beliefs[0]), segment_hints

        previous = memory.candidates
        age, log_weight, (states, segment_hints) = age_posterior.update_candidates(
            previous._replace(belief=(previous.belief, memory.segment_hints)),
            (jnp.zeros(settings.recurrent), Moments.init(hint.shape)),
            _estimate_hazard(settings, model, memory),
            compute_log_likelihood,
            update_beliefs,
        )
        candidates = Candidates(age, log_weight, states)
        memory, diagnostics = self._finish_step(model, candidates, transition)
        return HintMemory(
            memory.candidates, memory.episode_ended, segment_hints, hint_model
        ), diagnostics


class HintPretrainedInference(InferredBoundaryInference):
    """Infers the boundaries from hints in pretraining, and from transitions afterward."""

    def get_pretraining_inference(self) -> Inference:
        return HintBoundaryInference(self.spec, self.settings)


def _estimate_hazard(settings: SeCBADSettings, model: ModelParams, memory: Memory) -> Array:
    """Returns [candidates] the probability that each candidate's segment has just ended."""
    age_bin = age_posterior.get_age_bin(memory.candidates.age, memory.episode_ended)
    return age_posterior.estimate_hazard(settings.hazard, model.hazard_counts, age_bin)
