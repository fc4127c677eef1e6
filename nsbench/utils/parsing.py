"""Parses TOML and comma-separated lists, and rejects commas that may be part of a number."""

import re
import tomllib
from pathlib import Path
from typing import Any

from nsbench.errors import UsageError
from nsbench.utils.validation import parse_float

# Strings and comments are matched too, so that an array inside one is skipped.
_NUMERIC_ARRAY = re.compile(
    r"""\"\"\"(?s:.*?)\"\"\"|'''(?s:.*?)'''|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*"""
    r"|\[(?P<items>[\d\s.,_+eE-]*)\]"
)
_NUMBER_WITH_COMMA = re.compile(r"[+-]?(\d+,\d+([eE][+-]?\d+)?|\d{1,3}(,\d{3})+)")
_LEADING_ZERO_AFTER_COMMA = re.compile(r"(^|,)\s*[+-]?[\d.]+,0\d")


def parse_toml(text: str) -> dict[str, Any]:
    """Parses a TOML document. A float such as 10.000 becomes an `AmbiguousNumber`."""
    for match in _NUMERIC_ARRAY.finditer(text):
        if items := match["items"]:
            line_number = text.count("\n", 0, match.start()) + 1
            check_commas(f"line {line_number}", items)
    try:
        return tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1 if position else -1].strip()
        raise UsageError(f"not valid TOML: {error}{f': {line!r}' if line else ''}") from None


def read_toml(path: Path) -> tuple[dict[str, Any], bytes]:
    """Returns the contents of the TOML file at `path`, and its bytes."""
    try:
        source = path.read_bytes()
        return parse_toml(source.decode("utf-8-sig")), source
    except UnicodeDecodeError:
        raise UsageError("the file is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{error.strerror}.") from None


def check_commas(name: str, text: str) -> None:
    """Rejects a list in which a comma may be a decimal or thousands separator.

    That is the case before a leading zero, as in "1,000", and if only some commas are followed by
    a space, as in "0,5, 1,5".
    """
    groups = re.split(r",\s+", text.strip().removesuffix(","))
    has_mixed_spacing = len(groups) > 1 and any(map(_NUMBER_WITH_COMMA.fullmatch, groups))
    if has_mixed_spacing or _LEADING_ZERO_AFTER_COMMA.search(text):
        raise make_comma_error(name, text)


def make_comma_error(name: str, text: str) -> UsageError:
    """Returns the error for ambiguous commas in `text`, the value of `name`."""
    return UsageError(
        f"{name}: the commas in {' '.join(text.split())!r} are ambiguous. Write numbers like 1000 "
        "or 0.5, and a space after each comma between them."
    )
