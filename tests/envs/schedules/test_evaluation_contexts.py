import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench

ANGLES = {"uniform": [-3, 3]}
LISTED = {"duration": 3, "regimes": [{"goal": 2}, {"goal": 1, "bonus": 5}, {"goal": 2}, {}]}


def make_point(**changes):
    return nsbench.make_env("point_mass", **changes)


def list_contexts(env, seed=0):
    return jax.device_get(jax.jit(env.list_evaluation_contexts)(jax.random.key(seed)))


def run_steps(env, key, steps):
    return jax.lax.scan(env.step, env.init(key)[0], jnp.zeros((steps, 2)))[1]


def to_rows(context):
    return np.column_stack([context[name] for name in sorted(context)])


class Counting(nsbench.Schedule):
    """Has segments of 1, 3, 5, ... ticks, and none of the optional methods."""

    def __init__(self, binding, scale):
        self.name, self.scale = binding.name, scale

    def init(self, key):
        return jnp.int32(0)

    def step(self, tick):
        return tick + 1

    def segment(self, tick):
        return jnp.int32(jnp.sqrt(tick + 0.5))

    def context(self, tick):
        return {self.name: self.scale * self.segment(tick)}


def test_listed_regimes_are_distinct_and_precede_held_out_ones():
    env = make_point(
        **LISTED, order="random", context={"action_scale": 0.5}, held_out=[{"bonus": 7}]
    )
    contexts = list_contexts(env)
    assert contexts.context["goal"].tolist() == [2, 1, 0, 0]
    assert contexts.context["bonus"].tolist() == [0, 5, 0, 7]
    assert contexts.context["action_scale"].tolist() == [0.5] * 4
    assert contexts.valid.all() and contexts.held_out.tolist() == [False, False, False, True]
    assert (env.count_evaluation_contexts(), env.count_evaluation_contexts(False)) == (4, 3)


@pytest.mark.parametrize(
    ("changes", "expected_count"),
    [
        ({"duration": {"uniform": [1, 9]}, "context": {"goal": {"choice": [0, 1, 2]}}}, 3),
        ({"duration": 4, "recurrence": 0.6, "context": {"goal": ANGLES}}, 8),
        ({"duration": 4, "clock": "episode_steps", "context": {"goal": ANGLES}}, 8),
        ({"context": {"bonus": {"counting": 1.0}}}, 8),
        (
            {
                **LISTED,
                "duration": 13,
                "eval_contexts": 12,
                "context": {"action_scale": ANGLES | {"duration": 2, "clock": "episodes"}},
            },
            12,
        ),
    ],
    ids=["choice", "recurrence", "episode_steps", "user_schedule", "two_clocks"],
)
def test_drawn_contexts_are_the_first_that_the_seed_meets(changes, expected_count, monkeypatch):
    monkeypatch.setitem(nsbench.SCHEDULES, "counting", Counting)
    env = make_point(horizon=10, **changes)

    def list_and_run(key):
        return env.list_evaluation_contexts(key), run_steps(env, key, 300).regime.context

    contexts, stepped = jax.device_get(jax.jit(list_and_run)(jax.random.key(3)))
    expected = list(dict.fromkeys(map(tuple, to_rows(stepped))))[:expected_count]
    assert env.count_evaluation_contexts() == len(expected) == expected_count
    assert contexts.valid.all() and not contexts.held_out.any()
    np.testing.assert_allclose(to_rows(contexts.context), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("regime_count", "duration", "entry", "expected_goals"),
    [
        (3, 5000, ANGLES | {"duration": 1}, [0] * 6 + [0.25, 0.5]),
        (10, 2, ANGLES, [0.25 * index for index in range(10)]),
    ],
    ids=["faster_schedule", "more_regimes_than_eval_contexts"],
)
def test_each_listed_regime_is_evaluated_beside_a_drawn_entry(
    regime_count, duration, entry, expected_goals
):
    regimes = [{"goal": 0.25 * index} for index in range(regime_count)]
    env = make_point(regimes=regimes, duration=duration, context={"action_scale": entry})
    contexts = list_contexts(env)
    assert contexts.context["goal"].tolist() == expected_goals and contexts.valid.all()


@pytest.mark.parametrize("is_jitted", [False, True])
def test_wrapper_that_splits_the_key_lists_the_contexts_that_it_meets(is_jitted):
    class SplitsKey(nsbench.Wrapper):
        def init(self, key):
            def init_inner(key):
                return self.env.init(jax.random.split(key)[1])

            return (jax.jit(init_inner) if is_jitted else init_inner)(key)

    env = SplitsKey(SplitsKey(make_point(duration=1, context={"goal": ANGLES})))
    stepped = jax.jit(lambda: run_steps(env, jax.random.key(0), 8).regime.context)()
    np.testing.assert_allclose(list_contexts(env).context["goal"], stepped["goal"], atol=1e-6)


def test_rows_beyond_the_distinct_contexts_are_invalid_and_repeat_the_first():
    contexts = list_contexts(make_point(duration=5, context={"action_delay": {"uniform": [0, 2]}}))
    delays = contexts.context["action_delay"]
    assert contexts.valid.tolist() == [True] * 3 + [False] * 5
    assert sorted(delays[:3]) == [0, 1, 2] and (delays[3:] == delays[0]).all()


@pytest.mark.parametrize("clock", ["steps", "episodes"])
def test_drift_is_sampled_evenly_over_its_range(clock):
    env = make_point(
        eval_contexts=5, context={"bonus": {"linear": [0, 8], "over": 4000}}, clock=clock
    )
    np.testing.assert_allclose(list_contexts(env).context["bonus"], [0, 2, 4, 6, 8], atol=1e-5)


def test_drift_beside_a_script_is_sampled_at_the_starts_of_its_regimes():
    env = make_point(**LISTED, order="once", context={"action_bias": {"walk": [-1, 1], "sd": 0.1}})
    contexts = list_contexts(env)
    stepped = jax.jit(lambda: run_steps(env, jax.random.key(0), 10).regime.context)()
    assert contexts.valid.sum() == 4
    np.testing.assert_allclose(to_rows(contexts.context)[:4], to_rows(stepped)[::3], atol=1e-6)


def test_stationary_task_has_one_empty_context():
    contexts = list_contexts(env := make_point())
    assert (contexts.context, contexts.valid.tolist()) == ({}, [True])
    assert env.fix_context({}).spec == env.spec


def test_fix_context_applies_a_traced_context_through_wrappers():
    class Doubled(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, step._replace(reward=2 * step.reward)

    env = Doubled(make_point(duration=2, regimes=[{"goal": 0}, {"goal": 2}], hint=0.1))

    def run_fixed(context):
        fixed = env.fix_context(context)
        assert (fixed.spec, fixed.codes, fixed.name) == (env.spec, env.codes, env.name)
        return run_steps(fixed, jax.random.key(0), 6)

    steps = jax.device_get(jax.jit(jax.vmap(run_fixed))({"goal": jnp.array([0.0, 2.0])}))
    goals = np.array([[1, 0], [np.cos(2), np.sin(2)]])[:, None]
    expected = 2 * (1 - np.linalg.norm(steps.next_obs - goals, axis=-1))
    np.testing.assert_allclose(steps.reward, expected, atol=1e-5)
    assert not steps.regime.changed.any() and steps.regime.hint["goal"].std(axis=1).all()
    assert (steps.regime.features == np.array([[1, -1], [-1, 1]])[:, None]).all()


def test_fix_context_rejects_other_entries():
    with pytest.raises(nsbench.UsageError, match="context must have entries of sizes"):
        nsbench.make_env("point-goal").fix_context({"bonus": 1})


def test_fixed_regime_trains_each_seed_on_its_own_context():
    changes = {"duration": 2, "context": {"goal": ANGLES}}
    env, fixed = make_point(**changes), make_point(**changes, fixed_regime=5)
    fixed = cloudpickle.loads(cloudpickle.dumps(fixed))  # As a worker receives it.
    assert (fixed.spec, fixed.codes) == (env.spec, env.codes)
    assert "fixed_regime=5" in fixed.name and fixed.count_evaluation_contexts() == 1

    def get_goals(key):
        goals = [run_steps(x, key, 12).regime.context["goal"] for x in (env, fixed)]
        return *goals, fixed.list_evaluation_contexts(key).context["goal"]

    scheduled, constant, listed = jax.jit(jax.vmap(get_goals))(jax.random.split(jax.random.key(0)))
    np.testing.assert_allclose(constant, np.tile(scheduled[:, 10:11], 12), atol=1e-6)
    np.testing.assert_allclose(listed, scheduled[:, 10:11], atol=1e-6)
    assert constant[0, 0] != constant[1, 0]


def test_held_out_scalar_expands_to_the_vector_of_the_context():
    entry = {"choice": [-1, 1], "each": True}
    env = make_point(duration=2, context={"action_scale": entry}, held_out=[{"action_scale": 0.5}])
    assert env.evaluation_options.held_out[0]["action_scale"].tolist() == [0.5, 0.5]


def test_replacing_the_regimes_drops_the_held_out_ones(tmp_path):
    path = tmp_path / "held.toml"
    path.write_text('task = "point_mass"\nregimes = [{ goal = 1 }]\nheld_out = [{ goal = 2 }]')
    assert nsbench.make_env(path).count_evaluation_contexts() == 2
    assert nsbench.make_env(path, held_out=[]).count_evaluation_contexts() == 1
    assert nsbench.make_env(path, regimes=[{"goal": 2}]).count_evaluation_contexts() == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"held_out": [{"goal": 2}]}, r"held_out\[0\] is not held out"),
        ({"held_out": [{"goal": 3}, {"goal": 3, "bonus": 0}]}, r"held_out\[1\] repeats"),
        ({"held_out": [{"action_scale": 2}]}, "action_scale, which is not an entry of the context"),
        ({"held_out": [{"goal": 99}]}, "goal must be"),
        ({"held_out": {"goal": 3}}, "held_out must be a list of tables"),
        ({"context": {"action_bias": 0}, "held_out": [{"action_bias": [1, 0]}]}, "be a number"),
        ({"fixed_regime": 3}, "fixed_regime must be"),
        ({"eval_contexts": 0}, "eval_contexts must be"),
        ({"recurrence": 0.5}, "conflicts with regimes"),
    ],
)
def test_invalid_evaluation_keys_are_rejected(changes, message):
    with pytest.raises(nsbench.UsageError, match=message):
        make_point(**LISTED, **changes)


class Bandit(nsbench.Environment):
    def __init__(self, context):
        self.context = context

    def init(self, key):
        return (), jnp.zeros(1)

    def step(self, state, action):
        raise NotImplementedError

    def regime(self, state):
        return nsbench.Regime(self.context, jnp.zeros(0), 0, 1, False)


def test_user_environment_without_a_context_is_its_own_evaluation_context():
    env = Bandit({})
    assert env.count_evaluation_contexts() == env.count_evaluation_contexts(False) == 1
    assert env.fix_context({}) is env


def test_context_entries_that_cannot_be_fixed_are_rejected():
    class AddsEntry(nsbench.Wrapper):
        def regime(self, state):
            return self.env.regime(state)._replace(context={"arm": 1.0})

    for env in (Bandit({"arm": 1.0}), nsbench.Wrapper(AddsEntry(make_point()))):
        with pytest.raises(nsbench.UsageError, match="own context entry 'arm'"):
            env.count_evaluation_contexts()
