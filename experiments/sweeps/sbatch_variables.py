"""Selects the environment variables for sbatch, which prefers them to a batch script's options."""

from collections.abc import Mapping

from nsbench.experiments.sweeps.plan import RESERVED_OPTIONS, SlurmOptions
from nsbench.experiments.sweeps.slurm_queue import CONNECTION_VARIABLES

# The option that SBATCH_NAME sets, where it is not NAME in lower case.
_OPTION_BY_VARIABLE = {
    "ARRAY_INX": "array",
    "BURST_BUFFER": "bb",
    "CPU_FREQ_REQ": "cpu-freq",
    "DEBUG": "verbose",
    "MEM_PER_NODE": "mem",
    "REQ_SWITCH": "switches",
    "TIMELIMIT": "time",
    "WAIT4SWITCH": "switches",
}
# Each group requests one resource, so an explicit option replaces all of its group.
_OPTION_GROUPS = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"exclusive", "oversubscribe"},
)
# The batch script sets these, or relies on their defaults.
_SCRIPT_OPTIONS = ("cpus-per-task", "error", "export", "open-mode", "output", "requeue")


def select_variables(environment: Mapping[str, str], cluster: SlurmOptions) -> dict[str, str]:
    """Returns the connection variables, and each SBATCH_* variable whose option is not set."""
    flags = {
        "partition": cluster.partition,
        "account": cluster.account,
        "gpus-per-node": cluster.gpus,
        "mem": cluster.memory,
        "time": cluster.time,
    }
    user_options = tuple(option.removeprefix("--").partition("=")[0] for option in cluster.sbatch)
    options = {*RESERVED_OPTIONS, *_SCRIPT_OPTIONS, *user_options, *filter(flags.get, flags)}
    options = options.union(*(group for group in _OPTION_GROUPS if group & options))

    def is_unset(variable: str) -> bool:
        option = _OPTION_BY_VARIABLE.get(variable, variable.lower().replace("_", "-"))
        return option not in options and not option.startswith(user_options)  # An abbreviation.

    return {
        name: value
        for name, value in environment.items()
        if name.startswith(CONNECTION_VARIABLES)
        or (name.startswith("SBATCH_") and is_unset(name.removeprefix("SBATCH_")))
    }
