"""Where an adapter's names are in its base, which may have been saved under other prefixes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ckpt_callbacks._core.model.names import canonical

# transformers renames these on loading a vision model, and an adapter has the new names.
_OLD_LAYERS = {
    r"attention\.output\.dense": "o_proj",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
}


class Targets:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_place: dict[object, list[str]] = defaultdict(list)
        for name in names:
            self._by_place[_place(name)].append(name)

    def find(self, name: str) -> str | None:
        """Of those with its layer's numbers and its last module, the one that is most like it."""
        ours, fits = canonical(name).split("."), {}
        for other in self._by_place.get(_place(name), ()):
            theirs = canonical(other).split(".")
            short, long = sorted((ours, theirs), key=len)
            has_prefix = long[-len(short) :] == short
            overlap = len({*ours} & {*theirs}) / len({*ours, *theirs})
            # Outside numbered layers, a name such as `dense` is too common to go by.
            if has_prefix or overlap == 1 or any(map(str.isdigit, ours)):
                fits[other] = (ours == theirs, has_prefix, overlap)
        best = [other for other, fit in fits.items() if fit == max(fits.values())]
        return best[0] if len(best) == 1 else None


def _place(name: str) -> tuple[str, ...]:
    plain = canonical(name)
    for old, new in _OLD_LAYERS.items():
        plain = re.sub(rf"(?<![^.]){old}(?=\.\w+$)", new, plain)
    segments = plain.split(".")
    return (*filter(str.isdigit, segments[:-2]), *segments[-2:])
