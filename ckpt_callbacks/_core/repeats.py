"""When a finding only repeats an earlier one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ckpt_callbacks._core.finding import LEVELS, Finding, Severity

_ANY_NAME, _NO_NAME = "", "."


class Reported:
    """What a run has been told. A cause is news again only when it has grown graver."""

    def __init__(self) -> None:
        self._gravest: dict[tuple[str, str], int] = {}

    def add(self, finding: Finding) -> None:
        for name in (_ANY_NAME, *(finding.names or [_NO_NAME])):
            key = finding.rule, name
            self._gravest[key] = max(self._gravest.get(key, 0), LEVELS.index(finding.severity))

    def has(self, rule: str, level: Severity = "info", name: str = _ANY_NAME) -> bool:
        return self._gravest.get((rule, name), -1) >= LEVELS.index(level)

    def covers(self, rule: str, level: Severity, names: Sequence[str]) -> bool:
        return all(self.has(rule, level, name) for name in names or [_NO_NAME])

    def take_news(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings that say anything new. From now on they count as reported."""
        news = [f for f in findings if not self.covers(f.rule, f.severity, f.names)]
        for finding in news:
            self.add(finding)
        return news


@dataclass
class Episode:
    """A finding, and its repeats in later comparisons."""

    first: Finding
    latest: Finding
    seen_in: list[int] = field(default_factory=list)
    names: set[str] = field(default_factory=set)

    def is_repeated_by(self, finding: Finding) -> bool:
        if (finding.rule, finding.severity) != (self.first.rule, self.first.severity):
            return False
        # A warning on wholly different tensors is news. Idle experts differ every time.
        apart = self.names and finding.names and self.names.isdisjoint(finding.names)
        return not (apart and finding.reaches("warning"))


def episodes_of(by_check: Sequence[Sequence[Finding]]) -> list[Episode]:
    """In order of appearance. Several findings of one rule in one check stay apart."""
    episodes: list[Episode] = []
    for index, findings in enumerate(by_check):
        for finding in findings:
            earlier = (e for e in episodes if e.seen_in[-1] < index and e.is_repeated_by(finding))
            if (episode := next(earlier, None)) is None:
                episodes.append(episode := Episode(finding, finding))
            episode.latest = finding
            episode.seen_in.append(index)
            episode.names.update(finding.names)
    return episodes
