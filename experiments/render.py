"""Writes a video of a trained agent, with the regime, the reward, and its alarms or belief.

  nsbench render runs/dir
  nsbench render runs/dir --out=dir.gif --steps=300 --set=env.duration=100
  nsbench render runs/sweep --from_env=cheetah-dir --agent=context_avg --from_step=100_000

The agent continues from its final state, or from a kept checkpoint.
The stored run is not modified.
"""

from absl import flags

import nsbench
from nsbench.experiments.cli import binary
from nsbench.utils.validation import parse_number

_NUMERIC_FLAGS = [
    flags.DEFINE_string("steps", "600", "The number of environment steps."),
    flags.DEFINE_string("seed", None, "The agent's seed. Default: the run's first."),
    flags.DEFINE_string("width", "640", "The width of the video in pixels."),
    flags.DEFINE_string("fps", "25", "Frames per second."),
    flags.DEFINE_string("every", "1", "Environment steps per frame."),
]
_OTHER_FLAGS: list[flags.FlagHolder] = [
    flags.DEFINE_string("out", None, "An .mp4 or .gif path. Default: video.mp4 in the run."),
    flags.DEFINE_string("agent", None, "The agent, if the directory has several."),
    flags.DEFINE_string("trial", None, "The agent's trial. Default: the only one, or the tuned."),
    flags.DEFINE_string("from_env", None, "The training scenario, if the directory has several."),
    flags.DEFINE_string("env", None, "A scenario, task or scenario file that replaces the run's."),
    flags.DEFINE_boolean("frozen", False, "Stops the agent's learning."),
]
_FROM_STEP = flags.DEFINE_string("from_step", None, "The step of a kept checkpoint to start from.")
_SET = flags.DEFINE_multi_string("set", [], binary.SET_HELP)


def main(directory: str) -> None:
    settings, changes = binary.parse_assignments(_SET.value)
    options = {flag.name: parse_number(f"--{flag.name}", flag.value) for flag in _NUMERIC_FLAGS}
    options |= {flag.name: flag.value for flag in _OTHER_FLAGS}
    options["step"] = parse_number("--from_step", _FROM_STEP.value)
    print(f"Video: {nsbench.render(directory, settings=settings, changes=changes, **options)}")


if __name__ == "__main__":
    binary.run_command(main)
