import imageio.v2 as imageio
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.experiments.videos.camera import VideoCamera, render_images
from nsbench.experiments.videos.rollout import RolloutRecorder

pytestmark = [pytest.mark.xdist_group("videos"), pytest.mark.usefixtures("no_probes")]


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("source_run")
    env = nsbench.make_env("point-goal", duration=20)
    agent = nsbench.make_agent("avg", env, width=8)
    nsbench.run(env, agent, seeds=[1, 2], steps=30, workers=0, out=run_directory)
    return run_directory, env


@pytest.fixture(scope="module")
def recording(source_run):
    run_directory, env = source_run
    agent, camera = nsbench.deploy(run_directory, env), VideoCamera(env)
    recorder = RolloutRecorder(env, agent, 2, 70, camera)
    return agent, camera, recorder, recorder.record_steps()


def test_rollout_matches_the_trace_of_a_deployed_run(source_run, recording):
    agent, *_, rollout = recording
    trace = nsbench.run(source_run[1], agent, seeds=[2], steps=70, workers=0).trace
    assert trace.goal.nunique() > 1
    np.testing.assert_array_equal(rollout.context["goal"], trace.goal)
    np.testing.assert_allclose(rollout.reward, trace.reward, atol=1e-3)
    positions = rollout.scene_state.pose.positions[:, 0, :2]
    np.testing.assert_allclose(positions, trace[["obs_0", "obs_1"]], atol=1e-3)


def test_render_images_yields_the_requested_steps_in_order(recording):
    _, camera, recorder, rollout = recording
    renderer = camera.compile_renderer(recorder.row_shapes.scene_state, (96, 96))
    steps = range(0, 70, 9)
    images = list(render_images(renderer, rollout.scene_state, steps))
    centers = np.array([np.argwhere(x[..., 0] > x[..., 2]).mean(axis=0) for x in images])
    # The camera looks down from a distance of 4.8, with y pointing up in the image.
    positions = (centers[:, ::-1] - 47.5) * [1, -1] / 48 * 4.8 * np.tan(np.pi / 8)
    np.testing.assert_allclose(
        positions, rollout.scene_state.pose.positions[steps, 0, :2], atol=0.03
    )


def test_rollout_ends_before_the_first_non_finite_action(source_run):
    class NaNObservations(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, step._replace(obs=jnp.where(step.regime.segment == 3, jnp.nan, step.obs))

    run_directory, env = source_run[0], NaNObservations(source_run[1])
    recorder = RolloutRecorder(env, nsbench.deploy(run_directory, env), 1, 200, None)
    with pytest.warns(UserWarning, match="not finite at step 61"):
        rollout = recorder.record_steps()
    assert rollout.reward.shape == (61,) and np.isfinite(rollout.obs).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 0}, "seed 0"),
        ({"out": "a.avi"}, "ends in .mp4 or .gif"),
        ({"out": "a.gif", "steps": 5000}, "steps=5,000, every=1 and width=640 exceed"),
    ],
)
def test_render_rejects_invalid_options(source_run, options, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.render(source_run[0], **options)


@pytest.mark.long
def test_render_marks_alarms_for_a_task_without_a_scene(tmp_path):
    env = nsbench.make_env("lock-swap")
    agent = nsbench.make_agent("restartq_ucb", env, **{"detector.every": 2})
    nsbench.run(env, agent, seeds=[3], steps=5, workers=0, out=tmp_path)
    frames = imageio.mimread(nsbench.render(tmp_path, out=tmp_path / "a.gif", steps=8, width=200))
    has_alarm = [frame[0, 0, 0] > 200 for frame in frames]
    assert has_alarm == [False] * 4 + [True] * 4  # The second episode ends at step 4 of the video.
