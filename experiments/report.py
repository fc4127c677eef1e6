"""Writes report.html into the first directory, with its tables and figures in report/.

  nsbench report runs/core
  nsbench report runs/core runs/mine
  nsbench report runs/mine --reference
  nsbench report runs/core --agents=avg,context_avg --name=context_avg=Ours --baseline=avg

Each directory holds a run, a sweep, or several of them. They may be unfinished. With --reference,
no directory is required.
"""

from absl import flags

import nsbench
from nsbench.experiments.cli import binary
from nsbench.experiments.reports import options
from nsbench.utils.validation import parse_number

_OUT = flags.DEFINE_string("out", None, "The output directory. Default: the first directory.")
_AGENTS = flags.DEFINE_string("agents", None, "The agents to show, with commas. Default: all.")
_NAME = flags.DEFINE_multi_string(
    "name", [], "An agent's displayed name, such as context_avg=Ours. Repeatable."
)
_BASELINE = flags.DEFINE_string("baseline", None, "The agent for paired differences.")
_FIGURE_SIZE = flags.DEFINE_string(
    "figure_size", "{}x{}".format(*options.DEFAULT_FIGURE_SIZE), "A figure's size in inches."
)
_ORACLE = flags.DEFINE_string(
    "oracle", None, "The agent whose oracle-normalized return is 1. Default: the context oracle."
)
_SKIP = flags.DEFINE_string(
    "skip", str(options.DEFAULT_SKIP), "The initial fraction of steps that metrics skip."
)
_WITHIN = flags.DEFINE_string(
    "within", None, "The maximum detection delay in steps. Default: until the next change."
)
_REFERENCE = flags.DEFINE_boolean("reference", False, "Adds the built-in agents' results on core.")


def main(*directories: str) -> None:
    numbers = {flag.name: parse_number(f"--{flag.name}", flag.value) for flag in (_SKIP, _WITHIN)}
    report = nsbench.report(
        *directories,
        out=_OUT.value,
        agents=_AGENTS.value,
        names=options.parse_display_names(_NAME.value),
        baseline=_BASELINE.value,
        figure_size=options.parse_figure_size(_FIGURE_SIZE.value),
        oracle=_ORACLE.value,
        reference=_REFERENCE.value,
        **numbers,
    )
    print(f"{report.text}\n\nReport: {report.path}")


if __name__ == "__main__":
    binary.run_command(main)
