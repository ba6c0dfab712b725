"""How fast a layer moves in one run, against another."""

from dataclasses import dataclass

from ckpt_callbacks._core.dictlike import DictLike

STILL = 1000.0  # stands for the ratio where only one run moves


@dataclass(frozen=True, kw_only=True)
class Pace(DictLike):
    """Tensors of one layer that move further in the second run, or less far."""

    layer: str
    is_whole: bool  # all of the layer
    ratio: float  # second over first: the median over these steps
    step: int | None  # from which on
    since: str
    until: str | None  # None if it lasts
    share: float  # of the steps compared
    learning_rate_ratio: float | None
    names: list[str]

    @property
    def factor(self) -> float:
        return max(self.ratio, 1 / self.ratio)

    @property
    def in_words(self) -> str:
        if self.factor >= STILL / 2:
            return "alone moves" if self.ratio > 1 else "stands still"
        return f"{self.factor:.3g}x {'faster' if self.ratio > 1 else 'slower'}"
