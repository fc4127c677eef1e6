"""The footnote marks that follow an agent's name in every table and legend."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nsbench.storage.manifest import Manifest

# Each mark has one meaning, so the tables and figures of different reports can share a page.
MARKS = PRIVILEGED, PRETRAINED, EXTERNAL = "†", "‡", "§"


class AgentLabel(NamedTuple):
    """An agent's displayed name.

    Attributes:
      footnotes: the text of each footnote that applies to the agent, by mark.
    """

    name: str
    footnotes: tuple[tuple[str, str], ...] = ()

    @property
    def marks(self) -> str:
        return "".join(mark for mark, _ in self.footnotes)

    def __str__(self) -> str:
        return self.name + self.marks

    def expand(self) -> str:
        """Returns the name with the text of its footnotes, for a format that has no footnotes."""
        texts = "; ".join(text for _, text in self.footnotes)
        return f"{self.name} [{texts}]" if texts else self.name


def build_label(name: str, runs: Sequence[Manifest]) -> AgentLabel:
    """Returns the label of the agent `name`, with the footnotes that apply to any of `runs`."""
    footnotes = []
    if privileges := sorted({privilege for run in runs for privilege in run.privileges}):
        footnotes.append((PRIVILEGED, f"privileged: {', '.join(privileges)}"))
    if any(steps := {run.pretraining_steps for run in runs}):
        prefix = "up to " if len(steps) > 1 else ""
        footnotes.append((PRETRAINED, f"{prefix}{max(steps):,} steps of pretraining"))
    if any(run.external for run in runs):
        footnotes.append((EXTERNAL, "external agent, with self-declared privileges"))
    return AgentLabel(name, tuple(footnotes))


def format_footnotes(labels: Iterable[AgentLabel]) -> list[str]:
    """Returns one line per distinct footnote. It names its agents if its mark has several texts."""
    names: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
    for label in labels:
        for footnote in label.footnotes:
            names[footnote][label.name] = None
    text_counts = collections.Counter(mark for mark, _ in names)
    return [
        f"{mark} {text}" + (f" ({', '.join(names[mark, text])})" if text_counts[mark] > 1 else "")
        for mark, text in sorted(names, key=lambda footnote: MARKS.index(footnote[0]))
    ]
