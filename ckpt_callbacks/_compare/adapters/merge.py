"""The weights that merging an adapter would give, worked out as they are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ckpt_callbacks._compare.adapters.config import CONFIG, LoraConfig, read_config
from ckpt_callbacks._compare.sides import Side
from ckpt_callbacks._compare.tensors import AnyTensor, Shifted, Transposed, count, is_matrix
from ckpt_callbacks._core.model.kinds import kind_of
from ckpt_callbacks._core.model.names import respelt, without_peft
from ckpt_callbacks._core.model.roles import is_head, lora_half
from ckpt_callbacks._core.text import counted, shape
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import fault, some

# As peft writes it, and as diffusers rewrites it.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora(?:_(?P<table>embedding_)?[AB]|\.(?:down|up))(?:\.(?P<leaf>weight|bias))?"
)


@dataclass
class _Layer:
    module: str
    factors: dict[str, AnyTensor]  # lora_a, lora_b and perhaps bias
    is_table: bool = False


def with_adapter_merged(old: Side, new: Side) -> tuple[Side, Side]:
    """Where one side is an adapter alone, it becomes the other side with the adapter merged."""
    if _is_adapter_for(new, old):
        return _merged(new, old)
    if _is_adapter_for(old, new):
        return _merged(old, new)[::-1]
    return old, new


def _is_adapter_for(side: Side, base: Side) -> bool:
    if side.tensors.keys() == base.tensors.keys():
        return False
    if layers := _layers(side):
        # With the adapted layers' own weights it is a whole model.
        names = set(map(without_peft, side.tensors))
        is_alone = all(names.isdisjoint(_weight_names(layer)) for layer in layers.values())
        is_alone |= _is_saved_by_peft(side)
        return is_alone and not any(map(lora_half, base.tensors))
    # Any other method's tensors have names that its base lacks.
    if _is_saved_by_peft(side) and not _is_saved_by_peft(base):
        return not _endings(side) <= _endings(base)
    return False


def _is_saved_by_peft(side: Side) -> bool:
    return paths.segments(_file_of(side))[-1].startswith("adapter_model")


def _file_of(side: Side) -> str:
    return getattr(next(iter(side.tensors.values()), None), "path", "")


def _endings(side: Side) -> set[tuple[str, ...]]:
    return {tuple(without_peft(name).split(".")[-2:]) for name in side.tensors}


def _merged(adapter: Side, base: Side) -> tuple[Side, Side]:
    layers = _layers(adapter)
    config = _config(adapter, next(iter(layers), ""))
    rest = {without_peft(n): t for n, t in adapter.tensors.items() if not _FACTOR.fullmatch(n)}
    rest = {name: t for name, t in rest.items() if ".original_module." not in name}
    if strange := [name for name in rest if "lora" in name.lower() or name.endswith(".alpha")]:
        raise fault(adapter.label, f"{some(strange, 2)} is no part of plain LoRA, as peft saves it")
    locate = _Locator(base, [name for layer in layers.values() for name in _weight_names(layer)])
    # What the adapter saved whole, such as a new head or a resized embedding, replaces the base's.
    before, after = dict(base.tensors), base.tensors | {locate(n): t for n, t in rest.items()}
    targets = {}
    for layer in layers.values():
        names = [*map(locate, _weight_names(layer))]
        name = next((name for name in names if name in after), names[0])
        if name not in after and (table := _tied_table(layer, base)) is not None:
            after[name] = table
        if name in after:
            before.setdefault(name, after[name])
        targets[name] = layer
    if absent := [layer.module for name, layer in targets.items() if name not in after]:
        cause = f"{base.label} has no weights for {some(absent, 3)}; is it this adapter's base?"
        raise fault(adapter.label, cause)

    votes = Counter(_is_transposed(each, after[name]) for name, each in targets.items())
    # A square weight does not show its layout, and peft stores only that of the last layer.
    usual = votes[True] > votes[False] or (config.is_transposed and not votes[False])
    for name, layer in targets.items():
        after |= _shifted(name, layer, after, config, usual, adapter.label)
    note = (
        f"is a LoRA adapter of {counted(len(layers), 'layer')}. The figures are those of the base "
        "with it merged, in float32."
    )
    factors = {name: t for name, t in adapter.tensors.items() if _FACTOR.fullmatch(name)}
    merged = replace(adapter, tensors=after, notes=[*adapter.notes, note], factors=factors)
    return replace(base, tensors=before), merged


def _config(adapter: Side, module: str) -> LoraConfig:
    path = _file_of(adapter)
    if path and (config := read_config(path, module.partition(".")[0])):
        return config
    raise fault(
        adapter.label,
        f"this is an adapter, and its scaling is unknown without its {CONFIG}. "
        "Give the folder that peft's save_pretrained() wrote",
    )


def _layers(side: Side) -> dict[str, _Layer]:
    layers: dict[str, _Layer] = {}
    for name, tensor in side.tensors.items():
        if "lora" in name and (match := _FACTOR.fullmatch(without_peft(name))):
            layer = layers.setdefault(match["module"], _Layer(match["module"], {}))
            layer.factors["bias" if match["leaf"] == "bias" else lora_half(name) or ""] = tensor
            layer.is_table = bool(match["table"])
    return layers


def _weight_names(layer: _Layer) -> list[str]:
    return [f"{layer.module}.weight", f"{layer.module}.in_proj_weight"]


class _Locator:
    """An adapter's names in its base, where either may have a prefix that the other lacks."""

    def __init__(self, base: Side, examples: Iterable[str]) -> None:
        self._names = {respelt(without_peft(name)): name for name in base.tensors}
        heads: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            for head, tail in _splits(name):
                heads[tail].append(head)
        votes = Counter(
            (own, head)
            for example in examples
            for own, tail in _splits(example)
            for head in heads.get(tail, ())
            if not (own and head)
        )
        best = sorted(votes, key=lambda pair: (-votes[pair], pair != ("", "")))
        is_tied = len(best) > 1 and votes[best[0]] == votes[best[1]]
        self._own, self._theirs = best[0] if best and not is_tied else ("", "")

    def __call__(self, name: str) -> str:
        moved = self._theirs + name.removeprefix(self._own)
        return self._names.get(respelt(moved)) or self._names.get(respelt(name), name)


def _splits(name: str) -> Collection[tuple[str, str]]:
    """Each prefix with the rest, which keeps a module's name and every layer's number."""
    segments = name.split(".")
    numbered = (depth for depth, segment in enumerate(segments) if segment.isdigit())
    deepest = min(next(numbered, len(segments)), len(segments) - 2)
    return [
        ("".join(f"{each}." for each in segments[:depth]), ".".join(segments[depth:]))
        for depth in range(max(deepest, 0) + 1)
    ]


def _tied_table(layer: _Layer, base: Side) -> AnyTensor | None:
    """Savers leave out a head that is tied to the embedding."""
    if not is_head(f"{layer.module}.weight") or not _is_complete(layer):
        return None
    size = _outputs_and_inputs(layer)
    fitting = (t for n, t in base.tensors.items() if kind_of(n) == "embedding" and t.shape == size)
    return next(fitting, None)


def _is_complete(layer: _Layer) -> bool:
    a, b = layer.factors.get("lora_a"), layer.factors.get("lora_b")
    if a is None or b is None or not (is_matrix(a) and is_matrix(b)):
        return False
    return count(b) == b.shape[0] * a.shape[0]


def _outputs_and_inputs(layer: _Layer) -> tuple[int, ...]:
    return layer.factors["lora_b"].shape[0], *layer.factors["lora_a"].shape[1:]


def _is_transposed(layer: _Layer, weight: AnyTensor) -> bool | None:
    """Whether the weight has its inputs first, as GPT-2's has. None where that does not show."""
    if not _is_complete(layer) or layer.is_table or is_head(f"{layer.module}.weight"):
        return None
    size = _outputs_and_inputs(layer)
    return None if size == size[::-1] else tuple(weight.shape) == size[::-1]


def _shifted(
    name: str,
    layer: _Layer,
    weights: Mapping[str, AnyTensor],
    config: LoraConfig,
    usually_transposed: bool,
    label: str,
) -> dict[str, AnyTensor]:
    weight = weights[name]
    if not _is_complete(layer):
        raise fault(label, f"the A and B of {layer.module!r} are missing, empty or do not fit")
    if not is_matrix(weight) or weight.dtype.itemsize < 2:
        raise fault(label, f"the base's {name!r} is quantised; give the base in full precision")
    a, b, size = layer.factors["lora_a"], layer.factors["lora_b"], _outputs_and_inputs(layer)
    if len(size) == 2 and size == size[::-1]:
        is_transposed = layer.is_table or usually_transposed
    else:
        is_transposed = len(size) == 2 and tuple(weight.shape) != size
    if tuple(weight.shape) != (size[::-1] if is_transposed else size):
        raise fault(
            label,
            f"it changes {name!r} by {shape(size)} values, but the base's is "
            f"{shape(weight.shape)}. It is for another model, or for a grouped convolution",
        )
    scale = config.scale(layer.module, a.shape[0])
    left, right = (Transposed(a), Transposed(b)) if is_transposed else (b, a)
    shifted: dict[str, AnyTensor] = {name: Shifted(weight, left, right, scale)}
    if (bias := layer.factors.get("bias")) is not None:
        bias_name = name.removesuffix("weight") + "bias"
        if bias_name not in weights or weights[bias_name].shape != bias.shape:
            raise fault(label, f"it has a lora_bias for {layer.module!r}, whose base has no bias")
        shifted[bias_name] = Shifted(weights[bias_name], bias, torch.ones(1, 1), scale)
    return shifted
