"""The categories that figures are grouped by."""

import re
from collections.abc import Collection, Iterable, Mapping

from ckpt_callbacks._core.model.kinds import KINDS
from ckpt_callbacks._core.model.layers import find_layers
from ckpt_callbacks._core.model.patterns import PatternList, Patterns

CategorySpec = str | Mapping[str, PatternList] | None
PRESETS = ("kind", "layers", "modules", "framepack")
_FRAMEPACK = {
    "moe": "moe|gate|expert|processor",
    "camera": "cam_encoder|projector|camera",
    "framepack": "clean_x_embedder|framepack",
    "attention": "attn|attention",
}
_FRAMEPACK_CRITICAL = ("moe", "cam_encoder", "projector", "clean_x_embedder")


class Categories:
    """The ``categories`` option: by kind, a preset, or the user's own ordered patterns."""

    def __init__(self, spec: CategorySpec) -> None:
        self.given, self._spec = spec, _checked(spec)
        self._matched: dict[str, str] = {}
        self._layers: list[str] = []
        self.critical: tuple[str, ...] = _FRAMEPACK_CRITICAL if self._spec == "framepack" else ()
        if self._spec == "framepack":
            self._patterns = {
                category: Patterns(re.compile(substrings, re.IGNORECASE))
                for category, substrings in _FRAMEPACK.items()
            }
        else:
            self._patterns = {} if isinstance(self._spec, str) else self._spec

    def assign(self, kinds: Mapping[str, str]) -> dict[str, str]:
        """The category of each of a model's tensors, which are given as name -> kind."""
        if self._spec == "layers" and not kinds.keys() <= self._matched.keys():
            layers = find_layers(kinds)
            self._layers = [_not_all(label) for label in layers.labels]
            for name, row in layers.row_of.items():
                self._matched.setdefault(name, self._layers[row])  # a curve keeps its tag
        return {name: self.of(name, kind) for name, kind in kinds.items()}

    def of(self, name: str, kind: str) -> str:
        if self._spec == "kind":
            return kind
        if self._spec == "modules":
            top, dot, _ = name.partition(".")
            return _not_all(top if dot else "")
        if name not in self._matched:  # a live run asks again at every check
            matching = (key for key, group in self._patterns.items() if group.matches(name))
            self._matched[name] = next(matching, "other")
        return self._matched[name]

    def critical_names(self, names: Collection[str]) -> dict[str, list[str]]:
        """The tensors of each component that the preset calls critical."""
        return {part: [name for name in names if part in name.lower()] for part in self.critical}

    def order(self, found: Iterable[str]) -> list[str]:
        """Each category once, as declared or else as found, with ``other`` last."""
        present = dict.fromkeys(found)
        declared = KINDS if self._spec == "kind" else self._layers or self._patterns
        ordered = dict.fromkeys([*(key for key in declared if key in present), *present])
        return sorted(ordered, key=lambda category: category == "other")


def _not_all(name: str) -> str:
    """In tags, "all" stands for the whole model."""
    return "all_" if name == "all" else name or "other"


def _checked(spec: object) -> str | dict[str, Patterns]:
    if spec is None:
        return "kind"
    if isinstance(spec, str):
        if spec not in PRESETS:
            raise ValueError(f"categories has no preset {spec!r}; choose from {', '.join(PRESETS)}")
        return spec
    if not isinstance(spec, Mapping):
        raise TypeError(
            "categories takes a preset's name or a mapping of category to patterns, "
            f"not {type(spec).__name__}"
        )
    checked = {}
    for category, value in spec.items():
        if not isinstance(category, str):
            raise TypeError(f"categories needs text for a category's name, not {category!r}")
        if not category.strip():
            raise ValueError("categories has a category with an empty name")
        if category == "all":
            raise ValueError('categories cannot have one called "all": that is the whole model')
        checked[category] = Patterns(value, f"categories[{category!r}]")
        if not checked[category]:
            raise ValueError(f"categories[{category!r}] has no patterns")
    return checked
