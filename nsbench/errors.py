"""The errors that are shown to a user without a traceback, and their common messages."""

import difflib
import traceback
from collections.abc import Iterable


class UsageError(ValueError):
    """The input is invalid. Nothing has been compiled or overwritten."""


class RunError(RuntimeError):
    """A run could not continue. Its saved data is intact, and the same call resumes it."""


class Terminated(SystemExit):
    """A run has saved after SIGTERM, and the process should now exit."""


def make_unknown_name_error(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """Returns the error for a `name` that is not in `valid`, with the closest matches."""
    names = sorted(valid)
    matches = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.5)
    suggestion = f" Did you mean {' or '.join(matches)}?" if matches else ""
    return UsageError(f"unknown {kind} {name!r}.{suggestion} Valid: {', '.join(names) or 'none'}.")


def reject_renamed_methods(cls: type, **new_names: str) -> None:
    """Raises TypeError if `cls` has a method named by a key of `new_names`, which nothing calls."""
    for old, new in new_names.items():
        if callable(getattr(cls, old, None)):
            raise TypeError(f"{cls.__name__} defines {old}, which has been renamed to {new}.")


def describe_error(error: Exception) -> str:
    """Returns the message of `error`, followed by the traceback if the error is unexpected."""
    if isinstance(error, UsageError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"


def describe_failure(seed: int, phase: str, step: int, field: str) -> str:
    """Returns the message for a seed whose `field` was not finite on `step` of `phase`."""
    phase_suffix = "" if phase == "stream" else f" of {phase}"
    return f"seed {seed} failed at step {step:,}{phase_suffix}: {field} is not finite."
