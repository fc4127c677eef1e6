"""The `nsbench` command. It imports only the chosen subcommand, since absl's flags are global."""

import runpy
import sys
from importlib import metadata

from nsbench.errors import make_unknown_name_error

_COMMANDS = {
    "train": "train an agent on an environment, over many seeds",
    "sweep": "run scenarios × agents × settings × seeds, locally or on Slurm",
    "status": "show which jobs are done, running or failed",
    "report": "write tables, figures and an HTML report",
    "render": "write a video of a trained agent, with its regime and its belief",
    "list": "list the scenarios, tasks, factors and agents",
    "speed": "measure steps per second",
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command in ("--help", "-h", "help"):
        print("usage: nsbench COMMAND [--help]\n")
        for name, description in _COMMANDS.items():
            print(f"  {name:<7}{description}")
    elif command == "--version":
        print(f"nsbench {metadata.version('nsbench')}")
    elif command in _COMMANDS:
        runpy.run_module(f"nsbench.experiments.{command}", run_name="__main__", alter_sys=True)
    else:
        print(f"nsbench: {make_unknown_name_error('command', command, _COMMANDS)}", file=sys.stderr)
        sys.exit(2)
