"""Checks and converts the numbers and booleans that users pass."""

import math
import numbers
import re

from nsbench.errors import UsageError


class AmbiguousNumber(float):
    """A number written like 10.000, whose point may be a thousands separator.

    Its value reads the point as a decimal point. `require_real` and `require_integer` know the
    valid values, and reject it unless those rule out the other reading.
    """

    text: str


def reject_ambiguous_numbers(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> None:
    """Raises UsageError if a point in `value`, or in its items, can be a thousands separator.

    The resulting integer must be in [low, high]. With no upper bound, only a trailing zero
    indicates a separator, so 3.142 is valid.
    """
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            reject_ambiguous_numbers(name, item, low, high)
    elif isinstance(value, AmbiguousNumber):
        integer, has_trailing_zero = round(1000 * value), value.text.endswith("0")
        if low <= integer <= high and (has_trailing_zero or high < math.inf):
            options = f"{integer} or {repr(value) if has_trailing_zero else value.text + '0'}"
            raise UsageError(f"{name} is ambiguous: for {value.text}, write {options}.")


def require_real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` if it is a finite float32 number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < 3e38:  # type: ignore[operator]
        raise UsageError(f"{name} must be a finite number, not {value!r}.")
    reject_ambiguous_numbers(name, value, low, high)
    if not low <= float(value) <= high:
        minimum = f"{low:,.10g}"
        limits = f"at least {minimum}" if high == math.inf else f"from {minimum} to {high:,.10g}"
        raise UsageError(f"{name} must be {limits}, not {value!r}.")
    return float(value)


def require_integer(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> int:
    """Returns `value` as an int if it is an integer in [low, high]. It may be a float like 5e5."""
    if isinstance(value, AmbiguousNumber):
        raise UsageError(f"{name} must be an integer without a separator, not {value.text}.")
    number = require_real(name, value, low, high)
    if not number.is_integer():
        raise UsageError(f"{name} must be an integer, not {value!r}.")
    return int(number)


def require_bool(name: str, value: object) -> bool:
    """Returns `value` as a bool. It may be the text "true" or "false", in any case."""
    if str(value).lower() not in ("true", "false"):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return str(value).lower() == "true"


def parse_number(name: str, value: object) -> object:
    """Parses text such as 500_000 or 1e-4. Any other `value` is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        number = parse_float(value)
    except ValueError:
        raise UsageError(f"{name} must be a number, like 10000 or 0.5, not {value!r}.") from None
    is_integer = type(number) is float and number.is_integer() and abs(number) < 2**53
    return int(number) if is_integer else number


def parse_float(text: str) -> float:
    """Returns `float(text)`, or an `AmbiguousNumber` for three digits after the point."""
    if not re.fullmatch(r"[+-]?[\d_]+\.\d{3}", text := text.strip()) or abs(float(text)) < 1:
        return float(text)
    number = AmbiguousNumber(text)
    number.text = text
    return number
