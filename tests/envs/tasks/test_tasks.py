"""Each registered task on each engine, against Gymnasium and MuJoCo's model compiler."""

import copy
import functools
import operator

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from gymnasium_reference import Samples, make_gymnasium_env, sample_states, step_gymnasium
from support import assert_same_trees
from task_harness import BATCH_SIZE, TaskHarness, concatenate_trees, split_list

import nsbench.envs.registration  # noqa: F401
from nsbench.envs.engines.models import get_model_params
from nsbench.envs.factors.base import FACTORS
from nsbench.envs.task import TASKS
from nsbench.envs.tasks.robots.brax_task import BraxTask
from nsbench.envs.tasks.robots.robot import Robot

PHYSICAL_FACTORS = [name for name, x in FACTORS.items() if x.apply.__module__.endswith(".physics")]
BUILT_IN_TASKS = {name: cls for name, cls in TASKS.items() if cls.__module__.startswith("nsbench.")}
PENDULUMS = ("inverted_pendulum", "inverted_double_pendulum")
TERMINATING_TASKS = ("hopper", "walker2d", "ant", "humanoid", *PENDULUMS)
STOCHASTIC_TASKS = ("lock", "river", "linear_mdp")  # test_finite_mdp.py checks their factors.
DEFAULT_MJX_TASKS = ("half_cheetah", "brax/halfcheetah")  # The others need --full on MJX.

# Bounds on the quantiles of a state's largest error. docs/validation.md has the errors.
MJX_TOLERANCES = {0.5: 5e-5, 0.9: 5e-4, 0.99: 3e-3}
_HARNESSES = {}


def parametrize_tasks(base=object, names=None):
    """Runs a test on each subclass of `base` among `names`, on each of its engines."""
    cases = [
        pytest.param((name, x), id=f"{name}-{x}", marks=pytest.mark.xdist_group(name + x))
        for name, cls in BUILT_IN_TASKS.items()
        if issubclass(cls, base) and (names is None or name in names)
        for x in cls.engines
    ]
    return pytest.mark.parametrize("harness", cases, indirect=True)


@pytest.fixture
def harness(request, full):
    name, engine = request.param
    if engine == "mjx" and name not in DEFAULT_MJX_TASKS and not full:
        pytest.skip("Compiling every task for MJX needs --full.")
    if request.param not in _HARNESSES:
        if full:  # Otherwise the MJX programs of all tasks accumulate in memory.
            _HARNESSES.clear()
            jax.clear_caches()
        _HARNESSES[request.param] = TaskHarness(name, engine)
    return _HARNESSES[request.param]


def step_samples(harness, samples, context=None):
    """Takes one step from each of `samples`, whose number is a multiple of BATCH_SIZE."""
    initial_state, _ = harness.init([context or {}] * BATCH_SIZE)
    batches = []
    for qpos, qvel, action in zip(*map(split_list, samples[:3]), strict=True):
        state, _ = harness.set_state(initial_state, qpos, qvel)
        batches.append(harness.run_steps(state, action[None])[1])
    return jax.tree.map(lambda x: x[:, 0], concatenate_trees(batches))


def repeat_state(harness, qpos, qvel):
    """Returns BATCH_SIZE samples of one state, with the action 0."""
    row = qpos, qvel, np.zeros(harness.task.spec.action_size), 0, 0
    return Samples(*(np.float32([field] * BATCH_SIZE) for field in row))


def shift_samples(samples, offset):
    """Returns `samples` with `offset` added to the leading entries of qpos."""
    qpos = samples.qpos.copy()
    qpos[:, : len(offset)] += offset
    return samples._replace(qpos=qpos)


def get_sensor_indices(harness, *components):
    indices = harness.task.parts["sensor"].indices
    return [i for name in components for i in indices.get(name, ())]


def list_physical_bindings(harness):
    return [name for name in harness.bindings if name.partition(".")[0] in PHYSICAL_FACTORS]


def compute_errors(harness, actual, expected, components=None):
    """Returns each state's largest error. The humanoids' forces reach 10 kN, and count in kN."""
    errors = np.abs(actual.next_obs - expected.next_obs)
    if "humanoid" in harness.name:
        errors[:, get_sensor_indices(harness, "contact_forces")] /= 1000
    if components:
        return errors[:, get_sensor_indices(harness, *components)].max(axis=1)
    return np.maximum(errors.max(axis=1), np.abs(actual.reward - expected.reward))


def assert_small_errors(harness, errors, label=""):
    tolerances = {1: 1e-4} if harness.engine == "mujoco" else MJX_TOLERANCES
    if (harness.name, harness.engine) == ("pusher", "mjx"):
        tolerances = tolerances | {0.99: 1e-2}  # In 2% of states the C engine has a second contact.
    for quantile, tolerance in tolerances.items():
        assert np.quantile(errors, quantile) < tolerance, (label, quantile)


@parametrize_tasks(Robot)
def test_robot_step_matches_gymnasium(harness):
    samples, plane = sample_states(harness.name), harness.task.plane
    if "friction" in harness.factors or harness.name == "pusher":
        assert samples.has_contact.sum() > 20
    env = make_gymnasium_env(harness.name, harness.engine)
    for distance in (0, 500) if plane else (0,):
        shifted = shift_samples(samples, [distance] * plane)
        expected = step_gymnasium(env, shifted)

        actual = step_samples(harness, shifted)

        assert_small_errors(harness, compute_errors(harness, actual, expected))
        np.testing.assert_array_equal(actual.terminated, expected.terminated)
        assert expected.terminated.any() == (harness.name in TERMINATING_TASKS)
        assert not actual.truncated.any()


def make_synchronized_env(harness, state):
    """Returns Gymnasium's environment in the state of the first copy."""
    env = make_gymnasium_env(harness.name, harness.engine)
    qpos, qvel = (np.array(x, float)[0] for x in state.task.physics[:2])
    qpos[: harness.task.plane] = np.asarray(state.task.origin)[0]
    env.set_state(qpos, qvel)
    return env


@parametrize_tasks(Robot)
def test_robot_initial_observation_matches_gymnasium(harness):
    state, obs = harness.init()
    expected = make_synchronized_env(harness, state)._get_obs()
    np.testing.assert_allclose(np.asarray(obs)[0], expected, atol=1e-5)


@parametrize_tasks(Robot)
def test_robot_rollout_matches_gymnasium(harness):
    """From the second step on, some speeds are measured from a position that lags by a substep."""
    state, _ = harness.init()
    env = make_synchronized_env(harness, state)
    actions = harness.sample_actions(2 if harness.name in PENDULUMS else 4)
    state, steps = harness.run_steps(state, actions)
    rtol = 1e-3 if "humanoid" in harness.name else 0
    for t, action in enumerate(actions[:, 0]):
        obs, reward, *_ = env.step(action * env.action_space.high)
        np.testing.assert_allclose(steps.next_obs[0, t], obs, atol=1e-3, rtol=rtol)
        assert steps.reward[0, t] == pytest.approx(reward, abs=1e-4)

    task_state, plane = jax.device_get(state.task), harness.task.plane
    assert not task_state.physics.qpos[:, :plane].any()
    np.testing.assert_allclose(task_state.origin[0], env.data.qpos[:plane], atol=1e-5)


@parametrize_tasks(Robot, [x for x, cls in BUILT_IN_TASKS.items() if getattr(cls, "plane", 0)])
def test_robot_reward_is_unchanged_100_km_from_the_origin(harness):
    samples = sample_states(harness.name).select_rows(np.s_[-BATCH_SIZE:])
    actual = step_samples(harness, shift_samples(samples, [1e5]))
    np.testing.assert_allclose(actual.reward, step_samples(harness, samples).reward, atol=1e-4)


@parametrize_tasks(Robot)
def test_robot_initial_distribution_matches_gymnasium(harness):
    env = make_gymnasium_env(harness.name)
    expected = np.array([env.reset(seed=seed)[0] for seed in range(1000)])
    batches = [harness.init(seeds=seeds)[1] for seeds in split_list(range(1000))]
    actual = np.concatenate(batches, dtype=float)
    np.testing.assert_allclose(actual.std(0), expected.std(0), rtol=0.2, atol=2e-5)
    np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=0.2 * expected.std(0).max())


@parametrize_tasks(Robot)
def test_robot_horizon_matches_gymnasium(harness):
    gymnasium_id = make_gymnasium_env(harness.name).spec.id
    assert harness.env.spec.horizon == gymnasium.spec(gymnasium_id).max_episode_steps


def run_final_step(harness, episodes):
    """Returns the last step of each of the BATCH_SIZE `episodes`."""
    episode_steps = np.full(BATCH_SIZE, harness.env.spec.horizon - 1, np.int32)
    state = harness.init()[0]._replace(episode=np.int32(episodes), episode_steps=episode_steps)
    return harness.run_random_steps(state, 1)[1]


@parametrize_tasks()
def test_task_samples_a_new_initial_state_for_each_episode(harness):
    steps = concatenate_trees([run_final_step(harness, x) for x in split_list(range(104))])
    assert len(np.unique(steps.obs[:, 0], axis=0)) == (1 if harness.task.spec.states else 104)


@parametrize_tasks()
def test_task_keeps_the_final_observation_at_the_horizon(harness):
    steps = run_final_step(harness, range(BATCH_SIZE))
    assert (steps.truncated != steps.terminated).all()
    assert (steps.next_obs != steps.obs).any(axis=-1).all() or harness.name in STOCHASTIC_TASKS


def get_test_value(binding):
    """Returns a valid value that is not neutral."""
    if binding.factor.permutation:
        return np.roll(binding.neutral, 1)
    values = {"direction": -1, "action_delay": 2, "sensor_dropout": 1, "goal_position": 2}
    values |= {"wind": 4, "friction": 0.05, "slope": 0.2, "payload": 1, "slip": 1}
    return values.get(binding.name.partition(".")[0], 0.3)


def make_sensitive_task_state(harness):
    """Returns a task state in which every factor matters: moving, and on the ground if any."""
    state, _ = harness.init()
    if harness.name == "point_mass":  # It is in the bonus region.
        return np.where([True, False], np.float32(-1.5), state.task)
    if isinstance(harness.task, Robot):
        samples = sample_states(harness.name)
        is_valid = ~step_gymnasium(make_gymnasium_env(harness.name), samples).terminated
        is_valid &= samples.has_contact == samples.has_contact.any()
        is_valid &= samples.has_contact == np.roll(samples.has_contact, -1)
        samples = samples.select_rows([np.argmax(is_valid)] * BATCH_SIZE)
        return harness.set_state(state, samples.qpos, samples.qvel)[0].task
    for _ in range(100 if "friction" in harness.factors else 0):
        state, _ = harness.run_random_steps(state, 1)
        if (np.asarray(state.task.pipeline_state.contact.dist)[0] < 0).any():
            break
    return state.task


@parametrize_tasks(names=BUILT_IN_TASKS.keys() - set(STOCHASTIC_TASKS))
def test_factor_takes_effect_on_the_step_of_its_change(harness):
    task_state = make_sensitive_task_state(harness)

    def run_with_change(contexts):
        state, _ = harness.init(next_contexts=contexts, change_step=1)
        _, steps = harness.run_random_steps(state._replace(task=task_state), 4)
        return np.concatenate([steps.next_obs, steps.reward[..., None]], axis=-1)

    unchanged = run_with_change([])[0]
    # Another part may have no effect in this state. The recompiled models below cover those.
    parts = [name for x, name in harness.part_factors.items() if x in ("gear", "sensor_bias")]
    names = [*harness.factors, *parts]
    if harness.name == "brax/pusher":  # The hand touches nothing in this state.
        names.remove("friction")
    for contexts in split_list([{name: get_test_value(harness.bindings[name])} for name in names]):
        for context, actual in zip(contexts, run_with_change(contexts), strict=False):
            np.testing.assert_array_equal(actual[0], unchanged[0])
            affected_steps = np.s_[1:] if "friction" in context else 1
            assert np.abs(actual - unchanged)[affected_steps].max() > 1e-5, context


def assert_model_fields(harness, context, model, rtol):
    """Asserts that `context` gives the fields of `model`, with the derived constants on MJX."""
    params = harness.get_params(context)
    fields = params.keys() & {*get_model_params(model), "stat.meaninertia"}
    assert {"body_mass", "actuator_gear"} <= fields
    assert ("dof_invweight0" in fields) == (harness.engine == "mjx")
    for name in fields:
        expected = np.float32(operator.attrgetter(name)(model))
        is_derived = "invweight" in name or name in ("body_subtreemass", "stat.meaninertia")
        tolerance = 1e-3 if is_derived else rtol
        np.testing.assert_allclose(params[name], expected, tolerance, 1e-9, err_msg=name)


@parametrize_tasks((Robot, BraxTask))
def test_neutral_context_gives_the_unmodified_model(harness):
    is_brax = isinstance(harness.task, BraxTask)
    model = harness.task.model if is_brax else make_gymnasium_env(harness.name).model
    assert_model_fields(harness, {}, model, rtol=0)
    assert not harness.get_params({})["body_force"].any()


def compile_with_factor(task, path, name, value):
    """Returns the model in `path` compiled with a factor's edit, and the wind [nbody] along x."""
    spec, (factor, _, part) = mujoco.MjSpec.from_file(path), name.partition(".")
    kind = FACTORS[factor].parts
    indices = task.parts[kind].of(part or None) if kind else []

    def get_value(factor_name, index, neutral=1):
        return value if factor == factor_name and index in indices else neutral

    spec.compiler.settotalmass, spec.compiler.inertiafromgeom = -1, False
    for i, body in enumerate(spec.bodies[1:], 1):
        original = task.model.body(i)
        body.mass = get_value("mass", i) * original.mass[0] + get_value("payload", i, neutral=0)
        body.inertia = get_value("mass", i) * original.inertia
        body.ipos, body.iquat, body.explicitinertial = original.ipos, original.iquat, True
    if factor == "gravity":
        spec.option.gravity *= value
    if factor == "slope":  # The ground rises toward +x, so gravity pulls toward -x.
        rotation = np.zeros(4)
        mujoco.mju_axisAngle2Quat(rotation, np.array([0, 1, 0.0]), value)
        mujoco.mju_rotVecQuat(spec.option.gravity, task.model.opt.gravity, rotation)
        assert spec.option.gravity[0] < -1
    for i, motor in enumerate(spec.actuators):
        motor.gear *= get_value("gear", i)
    for i, joint in enumerate(spec.joints):
        joint.damping *= get_value("damping", task.model.jnt_dofadr[i])
        joint.stiffness *= get_value("stiffness", i)
    for geom in spec.geoms:
        geom.friction *= value if factor == "friction" else 1
    model = spec.compile()
    model.opt.solver = task.simulator.model.opt.solver
    return model, [get_value("wind", i, neutral=0) for i in range(model.nbody)]


@parametrize_tasks(Robot)
@pytest.mark.filterwarnings("ignore:compiler attribute")
def test_physical_factor_matches_a_recompiled_model(harness, full):
    samples = sample_states(harness.name)
    if "friction" in harness.factors:
        assert (samples.has_contact & samples.is_at_limit).sum() > 10
    if not full:  # The states with the most constraints are the most sensitive.
        order = np.lexsort([~samples.is_at_limit, ~samples.has_contact])
        samples = samples.select_rows(order[:24])
    env = make_gymnasium_env(harness.name, harness.engine)
    unchanged = step_gymnasium(env, samples)
    for name in list_physical_bindings(harness):
        if name.startswith("friction."):  # test_factors.py checks those contacts.
            continue
        value = 0.2 if name == "slope" else 2
        env.model, wind = compile_with_factor(harness.task, env.fullpath, name, value)
        expected = step_gymnasium(env, samples, wind)

        actual = step_samples(harness, samples, {name: value})

        # Gymnasium's other components and its reward reveal these factors, and nsbench's must not.
        reveals_factor = "humanoid" in harness.name or (harness.name == "ant" and any(wind))
        components = ("positions", "speeds") if reveals_factor else None
        errors = compute_errors(harness, actual, expected, components)
        if (harness.name, harness.engine) == ("pusher", "mjx") and "." in name:
            # The C engine's second contact has a larger effect on a heavy cylinder.
            assert np.median(errors) < MJX_TOLERANCES[0.5], name
        else:
            assert_small_errors(harness, errors, name)
        if "." not in name:
            effect = compute_errors(harness, actual, unchanged, components).max()
            assert effect > 20 * np.median(errors), name
        assert_model_fields(harness, {name: value}, env.model, rtol=1e-6)


@parametrize_tasks(BraxTask)
def test_brax_task_derives_the_constants_from_its_masses(harness):
    model, name = copy.copy(harness.task.model), harness.part_factors["mass"]
    bodies = harness.task.parts["body"].of(name.partition(".")[2])
    model.body_mass[bodies] *= 3
    model.body_inertia[bodies] *= 3
    mujoco.mj_setConst(model, mujoco.MjData(model))
    model.stat.meaninertia = model.dof_M0.mean()
    assert_model_fields(harness, {name: 3}, model, rtol=1e-6)


@parametrize_tasks(BraxTask, ["brax/halfcheetah"])
@pytest.mark.filterwarnings("ignore:Accessing `ncon`")
def test_brax_task_rollout_matches_brax(harness):
    state, _ = harness.init()
    _, actual = harness.run_random_steps(state, 5)
    expected = jax.tree.map(lambda x: np.asarray(x)[0], state.task)
    step_brax = jax.jit(harness.task.env.step)
    for t, action in enumerate(harness.sample_actions(5)[:, 0]):
        expected = step_brax(expected, action)
        np.testing.assert_allclose(actual.next_obs[0, t], expected.obs, atol=1e-3)
        assert actual.reward[0, t] == pytest.approx(float(expected.reward), abs=1e-4)


@parametrize_tasks(BraxTask, ["brax/halfcheetah"])
def test_brax_task_resets_its_position_to_the_origin(harness):
    state, _ = harness.run_random_steps(harness.init()[0], 5)
    assert not np.asarray(state.task.pipeline_state.qpos)[:, : harness.task.plane].any()


@parametrize_tasks()
def test_task_does_not_diverge_at_the_ends_of_any_factor_range(harness, full):
    bindings = [harness.bindings[x] for x in harness.factors if not FACTORS[x].permutation]
    contexts = [{x.name: end} for x in bindings for end in (x.low, x.high) if end != x.neutral]
    physical = [context for context in contexts if context.keys() & PHYSICAL_FACTORS]
    others = [context for context in contexts if context not in physical]
    physical_steps = 1000 if full else 10 if harness.engine == "mjx" else 200
    diverged = []
    for group, step_count in ((physical, physical_steps), (others, 2)):
        for batch in split_list(group):
            actions = harness.sample_actions(step_count, is_shared=False)
            _, steps = harness.run_steps(harness.init(batch)[0], actions)
            diverged += [x for x, flags in zip(batch, steps.diverged, strict=False) if flags.any()]
            assert np.isfinite(steps.next_obs).all()
    assert diverged == []


def run_with_nan(harness, field):
    """Runs 3 steps from a state in which the field `field` of copy 1 has a NaN."""

    def inject_nan(path, leaf):
        if getattr(path[-1], "name", "") in (field, "qacc_warmstart"):
            leaf = np.array(leaf)
            leaf[1, -1] = np.nan
        return leaf

    state, _ = harness.init(seeds=range(BATCH_SIZE))
    return harness.run_random_steps(jax.tree.map_with_path(inject_nan, state), 3)


@parametrize_tasks((Robot, BraxTask))
def test_nan_state_is_flagged_and_reset(harness):
    for field in ("qpos", "qvel"):
        state, steps = run_with_nan(harness, field)
        assert np.argwhere(steps.diverged).tolist() == [[1, 0]]
        assert steps.truncated[1, 0] and not steps.terminated[1, 0] and steps.reward[1, 0] == 0
        assert not any(np.isnan(x).any() for x in jax.tree.leaves((state.task, steps)))


@parametrize_tasks((Robot, BraxTask))
def test_nan_state_does_not_affect_other_seeds(harness):
    select_others = functools.partial(jax.tree.map, lambda x: np.delete(x, 1, axis=0))
    _, expected = harness.run_random_steps(harness.init(seeds=range(BATCH_SIZE))[0], 3)
    for field in ("qpos", "qvel"):
        assert_same_trees(select_others(run_with_nan(harness, field)[1]), select_others(expected))


@parametrize_tasks(Robot)
def test_robot_observation_reveals_no_physical_factor(harness):
    samples = sample_states(harness.name).select_rows([-1] * BATCH_SIZE)

    def observe(contexts):
        return harness.set_state(harness.init(contexts)[0], samples.qpos, samples.qvel)[1]

    names = list_physical_bindings(harness)
    for contexts in split_list([{name: get_test_value(harness.bindings[name])} for name in names]):
        np.testing.assert_allclose(observe(contexts), observe([]), atol=2e-5)


@parametrize_tasks(names=["humanoid", "humanoid_standup", "brax/humanoid", "brax/humanoidstandup"])
def test_humanoid_observes_nominal_masses_and_the_commanded_action(harness):
    contexts = [{}, {"mass": 2}, {"payload": 5}, {"gear": -1}, {"action_scale": 0}]
    _, steps = harness.run_random_steps(harness.init(contexts)[0], 1)
    neutral, *changed = steps.next_obs[: len(contexts), 0]
    masses, forces = slice(54, 150, 10), slice(-17, None)
    if isinstance(harness.task, Robot):
        forces = get_sensor_indices(harness, "motor_forces")
    assert neutral[masses].min() > 1 and np.abs(neutral[forces]).max() > 10
    for obs in changed:
        assert np.abs(obs - neutral)[:45].max() > 0.01
        np.testing.assert_array_equal(obs[masses], neutral[masses])
        np.testing.assert_array_equal(obs[forces], neutral[forces])


@parametrize_tasks(Robot, ["ant", "humanoid"])
def test_contact_forces_exclude_wind(harness):
    qpos = harness.task.initial_qpos.copy()
    qpos[2] = 5
    airborne = repeat_state(harness, qpos, np.zeros(harness.task.model.nv))
    without_wind = step_samples(harness, airborne).next_obs
    with_wind = step_samples(harness, airborne, {"wind": 0.5}).next_obs
    x_speed = get_sensor_indices(harness, "speeds")[0]
    assert not with_wind[:, get_sensor_indices(harness, "contact_forces")].any()
    assert (with_wind[:, x_speed] > without_wind[:, x_speed] + 1e-3).all()


@parametrize_tasks(Robot, ["ant"])
def test_contact_forces_of_a_resting_ant_sum_to_its_weight(harness):
    """Low gravity keeps the forces inside the observation's clipping range of ±1."""
    env = make_gymnasium_env("ant", reset_noise_scale=0)
    env.model.opt.gravity *= 0.2
    env.reset()
    for _ in range(400):
        env.step(np.zeros(8))
    samples = repeat_state(harness, env.data.qpos, env.data.qvel)
    forces = step_samples(harness, samples, {"gravity": 0.2}).next_obs[0, 27:].reshape(13, 6)
    assert forces[:, 5].sum() == pytest.approx(0.2 * 9.81 * env.model.body_mass.sum(), rel=0.01)
