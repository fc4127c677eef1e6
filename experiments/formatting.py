"""Formats counts, seeds and tables as plain text."""

import itertools
from collections.abc import Collection, Iterable, Sequence


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def format_seeds(numbers: Iterable[int]) -> str:
    """Returns sorted ranges such as "3, 100-104", abbreviated if there are more than four."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ranges = [[seed for _, seed in group] for _, group in groups]
    texts = [f"{seeds[0]}-{seeds[-1]}" if len(seeds) > 1 else str(seeds[0]) for seeds in ranges]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:3], "..."])


def format_columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Returns aligned, never truncated rows. `right` has the indices of right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
