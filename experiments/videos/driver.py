"""`nsbench.render`, which runs a trained agent and writes a video."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np

from nsbench.agents.wrappers.deployment import deploy_source
from nsbench.agents.wrappers.source_run import SourceRun
from nsbench.environment import Environment
from nsbench.envs import registration
from nsbench.errors import UsageError
from nsbench.experiments.videos.camera import VideoCamera, render_images
from nsbench.experiments.videos.overlay import Overlay
from nsbench.experiments.videos.rollout import RolloutRecorder
from nsbench.runtime.job import MAX_SEED
from nsbench.storage.manifest import Manifest, format_privileges
from nsbench.utils.files import open_atomic, report_write_errors
from nsbench.utils.validation import require_integer, require_real

_MAX_STEPS = 100_000
_MAX_GIF_PIXELS = 2**29  # The GIF writer holds all frames in memory.


def render(
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    steps: int = 600,
    seed: int | None = None,
    agent: str | None = None,
    trial: str | None = None,
    from_env: str | None = None,
    step: int | None = None,
    env: Environment | str | os.PathLike[str] | None = None,
    changes: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    frozen: bool = False,
    width: int = 640,
    fps: float = 25,
    every: int = 1,
) -> Path:
    """Writes a video of one stored agent, which continues from its final state or a checkpoint.

    Args:
      folder: the directory of a run or of a sweep.
      out: an .mp4 or .gif path. The default is video.mp4, or video-STEP.mp4 with `step`, in the
        directory of the agent's run.
      steps: the number of environment steps.
      seed: the agent's seed. The default is the run's first.
      agent: the agent's name, if `folder` has several.
      trial: the agent's trial, if there are several and tuning chose none.
      from_env: the scenario on which the agent was trained, if `folder` has several.
      step: the step of a kept checkpoint to start from.
      env: an environment or a scenario that replaces the run's.
      changes: overrides for the scenario, as in `make_env`.
      settings: overrides for the agent, as in `deploy`.
      frozen: whether the agent stops learning.
      width: the width in pixels.
      fps: frames per second.
      every: environment steps per frame.

    Returns:
      The path of the video.
    """
    directory = Path(folder).expanduser()
    source = SourceRun(directory, trial, step=step, agent=agent, env=from_env)
    seed = source.seeds[0] if seed is None else require_integer("seed", seed, 0, MAX_SEED)
    source.check_seeds([seed])
    path = source.get_run_directory(seed) / (f"video-{source.step}.mp4" if step else "video.mp4")
    path = path if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
        raise UsageError(f"{path} must be a file that ends in .mp4 or .gif.")
    steps = require_integer("steps", steps, 1, _MAX_STEPS)
    every = require_integer("every", every, 1)
    width = require_integer("width", width, 160, 3840) // 2 * 2
    fps = require_real("fps", fps, 1, 50)
    if path.suffix.lower() == ".gif" and steps // every * width**2 > _MAX_GIF_PIXELS:
        raise UsageError(
            f"steps={steps:,}, every={every:,} and width={width} exceed the GIF limit of "
            f"{_MAX_GIF_PIXELS:,} pixels. Write an .mp4, reduce steps or width, or increase every."
        )
    if source.get_failure(seed):
        raise UsageError(f"seed {seed} failed in {directory}. Choose another seed.")

    env = _resolve_env(source.manifest, env, changes or {})
    deployed = deploy_source(source, env, agent, frozen, settings or {})
    title = f"{deployed.name} on {env.name}" + (f", from step {source.step:,}" if step else "")
    if privileges := format_privileges(deployed.privileges):
        title += "\n" + "; ".join(privileges)
    try:
        camera = VideoCamera(env)
    except UsageError as error:
        camera, title = None, f"{title}\nNo image: {error}"

    recorder = RolloutRecorder(env, deployed, seed, steps, camera)
    shape = 2 * round(width * (0.28 if camera else 0.12)), width
    with ThreadPoolExecutor(1) as executor:  # The renderer and the rollout compile concurrently.
        state_shapes = recorder.row_shapes.scene_state
        renderer = camera and executor.submit(camera.compile_renderer, state_shapes, shape)
        rollout = recorder.record_steps()
    frame_steps = range(0, len(rollout.reward), every)
    images: Iterable[np.ndarray] = itertools.repeat(np.full((*shape, 3), 90, np.uint8))
    if renderer:
        images = render_images(renderer.result(), rollout.scene_state, frame_steps)
    _write_video(path, map(Overlay(rollout, title, width).draw_frame, images, frame_steps), fps)
    return path


def _resolve_env(
    run: Manifest, env: Environment | str | os.PathLike[str] | None, changes: Mapping[str, Any]
) -> Environment:
    """Returns the environment that `env` names, or that of `run` if `env` is None."""
    if isinstance(env, Environment):
        if changes:
            raise UsageError("changes requires env to be a scenario, not an Environment.")
        return env
    if env is not None:
        return registration.make_env(env, seeds=1, **changes)
    is_wrapped = re.search(r"\+\w+$", run.env) and f"{run.env}.toml" not in run.sources
    if is_wrapped or "task" not in run.scenario:
        raise UsageError(f"{run.env} was built in Python. Pass it to nsbench.render as env.")
    return registration.rebuild_env(run.scenario, changes, run.env)


def _write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    # Otherwise imageio starts ffmpeg with a fork, which can deadlock while JAX has threads.
    os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"
    options: Any = {"fps": fps, "macro_block_size": 2, "quality": 7}
    options["output_params"] = ["-preset", "veryfast"]  # A third of the default's CPU time.
    if path.suffix.lower() == ".gif":
        options = {"duration": 1000 / fps, "loop": 0}
    with tempfile.TemporaryDirectory() as directory, report_write_errors(path.parent):
        temporary_path = Path(directory) / f"video{path.suffix.lower()}"
        with imageio.get_writer(temporary_path, **options) as writer:
            for frame in frames:
                writer.append_data(frame)  # type: ignore[attr-defined]
        with open_atomic(path) as file:
            file.write(temporary_path.read_bytes())
