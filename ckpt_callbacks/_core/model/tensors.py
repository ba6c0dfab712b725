"""What a live model's structure says of each tensor, and which tensors a pattern covers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ckpt_callbacks._core.model.patterns import Patterns


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What the model's structure says of a tensor. It is the same on every rank that has it."""

    name: str
    shape: tuple[int, ...]
    values: int
    dtype: str
    kind: str
    aliases: tuple[str, ...] = ()  # its other names, when it is tied or its module is shared
    is_buffer: bool = False
    beside_statistics: bool = False  # its module keeps running statistics
    unregistered: Literal["", "container", "cast"] = ""
    bypassed: bool = False  # under a layer whose parent reads the weight and never calls it
    misspelling: str = ""  # an assignment that was meant to freeze it

    def is_weight(self, trainable: bool) -> bool:
        """Whether reports list it. A plain tensor on a module counts only if it trains."""
        return not self.is_buffer and (trainable or not self.unregistered)


def names_under(patterns: Patterns, infos: Collection[TensorInfo]) -> set[str]:
    """The tensors that patterns match. Aliases count for a pattern that matches nothing else."""
    names: set[str] = set()
    for pattern in patterns:
        direct = [info.name for info in infos if pattern.matches(info.name)]
        names.update(direct or (i.name for i in infos if any(map(pattern.matches, i.aliases))))
    return names


def expected_names(patterns: Patterns, infos: Collection[TensorInfo]) -> dict[str, list[str]]:
    """What each expect_update pattern covers. Buffers count where it matches no parameter."""
    parameters, covered = [info for info in infos if not info.is_buffer], {}
    for pattern in patterns:
        names = names_under(pattern, parameters) or names_under(pattern, infos)
        covered[str(pattern)] = [info.name for info in infos if info.name in names]
    return covered
