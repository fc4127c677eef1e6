"""Flag parsing and error reporting that all commands share."""

import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import app, flags, logging

from nsbench.errors import RunError, Terminated, UsageError, make_unknown_name_error
from nsbench.utils.parsing import check_commas, make_comma_error, parse_toml
from nsbench.utils.user_modules import import_file
from nsbench.utils.validation import parse_number, require_integer

SET_HELP = "An override, such as agent.width=128 or env.duration=500. Repeatable."
WORKERS_HELP = "The maximum number of local cores or GPUs. Default: as many as memory allows."
EVAL_EVERY_HELP = "Steps between evaluations of a frozen copy; 0 for none. Default: the suite's."
EVAL_ACTION_HELP = "The action in evaluations: sample or mean."
EVAL_STEPS_HELP = "Scored steps per regime in an evaluation. Default: whole horizons, about 1000."
CHECKPOINTS_HELP = "Steps at which to keep the agents' states, such as 1e5,2e5."

_IMPORT = flags.DEFINE_multi_string(
    "import", [], "A Python file that registers agents, tasks, factors and so on. Repeatable."
)
# Parameters of `make_env` and `deploy`, which --set must not be able to pass.
_RESERVED_NAMES = re.compile(r"env\.(name|engine|seeds)|agent\.(agent|frozen|seed_shift)")
_RESUME_HINT = "The same command resumes from the last checkpoint."


def run_command(main: Callable[..., None]) -> None:
    """Parses the flags, imports the user's files, and calls `main` with the positional arguments.

    The exit status is 2 for invalid input, 1 for a failed run, and 128 + n after signal n.
    """

    def call_main(argv: Sequence[str]) -> None:
        try:
            inspect.signature(main).bind(*argv[1:])
        except TypeError:
            message = "the directory of a run or a sweep is required. See --help."
            if argv[1:]:
                message = f"unexpected argument {argv[-1]!r}. Flags have the form --name=value."
            raise UsageError(message) from None
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Hides the INFO messages of JAX and orbax.
        for path in _IMPORT.value:
            import_file(Path(path))
        main(*argv[1:])
        sys.stdout.flush()

    def exit_immediately(*_: object) -> None:
        """Handles SIGINT, since hooks such as JAX's garbage collector's swallow KeyboardInterrupt.

        This is safe because writes are atomic and workers exit with this process. A run defers the
        signal while it takes steps.
        """
        os.write(2, f"nsbench: interrupted. {_RESUME_HINT}\n".encode())
        os._exit(128 + signal.SIGINT)

    signal.signal(signal.SIGINT, exit_immediately)
    try:
        app.run(call_main, flags_parser=_parse_flags)
    except UsageError as error:
        _exit_with_error(2, str(error))
    except RunError as error:
        _exit_with_error(1, str(error))
    except KeyboardInterrupt:
        _exit_with_error(128 + signal.SIGINT, f"interrupted. {_RESUME_HINT}")
    except Terminated:
        _exit_with_error(128 + signal.SIGTERM, f"terminated. {_RESUME_HINT}")
    except BrokenPipeError:  # As in `nsbench list | head`.
        os._exit(128 + signal.SIGPIPE)


def parse_integer(name: str, text: str, low: int, high: int) -> int:
    """Parses text such as 500_000 or 5e5, and checks that it is from `low` to `high`."""
    return require_integer(name, parse_number(name, text), low, high)


def read_integer_flag(flag: flags.FlagHolder, low: int, high: int, default: Any = None) -> Any:
    """Returns a string flag as an integer from `low` to `high`, or `default` if it is unset."""
    return default if flag.value is None else parse_integer(f"--{flag.name}", flag.value, low, high)


def read_integer_list_flag(flag: flags.FlagHolder, low: int, high: int) -> list[int]:
    """Returns the items of a list flag as integers from `low` to `high`."""
    return [parse_integer(f"--{flag.name}", text, low, high) for text in flag.value or ()]


def parse_assignments(
    texts: Sequence[str], prefixes: Sequence[str] = ("agent", "env"), searches: bool = False
) -> list[dict[str, Any]]:
    """Parses the values of `--set`. A later assignment overrides an earlier one.

    Args:
      texts: assignments of the form PREFIX.NAME=VALUE.
      prefixes: the valid prefixes.
      searches: whether an agent's setting may be a list of values or a distribution.

    Returns:
      For each of `prefixes`, the values by name.
    """
    tables: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        prefix, _, key = name.partition(".")
        if not equals or not key or prefix not in tables:
            raise UsageError(f"--set={text} must have the form agent.NAME=VALUE or env.NAME=VALUE.")
        if _RESERVED_NAMES.fullmatch(name):
            raise UsageError(f"--set={text}: {key} is not a setting. See --help for the flags.")
        if searches and prefix == "agent" and re.fullmatch(r"\[[^][{}]*\]", value):
            tables[prefix][key] = _split_list(f"--set={name}", value[1:-1])
        elif prefix == "env" or (searches and value.startswith("{")):
            tables[prefix][key] = _parse_toml_value(text, value)
        else:
            tables[prefix][key] = value
    return list(tables.values())


def _split_list(name: str, text: str) -> list[str]:
    """Splits the values of a search. A repeated one, as in "0,1,0,3", indicates decimal commas."""
    check_commas(name, text)
    items = [item.strip(" \"'") for item in text.split(",") if item.strip()]
    if len(set(items)) < len(items) and re.search(r"\d,\d", text):
        raise make_comma_error(name, text)
    return items


def _parse_toml_value(text: str, value: str) -> Any:
    try:
        return parse_toml(f"value = {value}")["value"]
    except UsageError as error:
        if re.fullmatch(r"[A-Za-z_][\w/-]*", value):  # A string whose quotes the shell removed.
            return value
        raise UsageError(f"--set={text}: {error}") from None


def _parse_flags(argv: list[str]) -> list[str]:
    """Returns the program name and the positional arguments, or prints the help and exits."""
    command_flags = [*flags.FLAGS.get_key_flags_for_module(sys.argv[0]), flags.FLAGS[_IMPORT.name]]
    if {"-h", "-help", "--help"} & set(argv):  # absl's help would exit with status 1.
        print(sys.modules["__main__"].__doc__)
        for flag in command_flags:
            default = f" Default: {flag.default}." if flag.default not in (None, []) else ""
            text = flag.help.partition(";\n")[0]  # absl appends a sentence to repeatable flags.
            print(flags.text_wrap(f"--{flag.name:<12}{text}{default}", 100, " " * 16, "  "))
        sys.exit(0)
    try:
        arguments = list(flags.FLAGS(argv))
    except flags.UnrecognizedFlagError as error:
        names = [f"--{flag.name}" for flag in command_flags]
        raise make_unknown_name_error("flag", f"--{error.flagname}", names) from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    for flag in command_flags:
        if isinstance(flag.parser, flags.ListParser) and flag.value:
            check_commas(f"--{flag.name}", ",".join(flag.value))
        if flag.name == "out" and flag.value == "":
            raise UsageError("--out is empty.")
    return arguments


def _exit_with_error(status: int, message: str) -> NoReturn:
    print(f"nsbench: {message}", file=sys.stderr)
    sys.exit(status)
