"""The weights that merging an adapter would give, worked out as they are read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt_callbacks._compare.adapters.config import CONFIG, LoraConfig, read_configs
from ckpt_callbacks._compare.adapters.layers import Layer, find_layers
from ckpt_callbacks._compare.adapters.targets import Targets
from ckpt_callbacks._compare.sides import Side
from ckpt_callbacks._compare.tensors import AnyTensor
from ckpt_callbacks._core.model.kinds import kind_of
from ckpt_callbacks._core.model.names import without_peft
from ckpt_callbacks._core.model.roles import LEAST_TOKENS, is_head, lora_half
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming, some
from ckpt_callbacks._rules.options import CompareOptions

_GIVE_THE_FOLDER = "give the folder that peft's save_pretrained() writes"
_UNMERGED = f"its adapter is not merged into these figures. To see its effect, {_GIVE_THE_FOLDER}."


def with_adapter_merged(old: Side, new: Side, options: CompareOptions) -> tuple[Side, Side]:
    """Where one side is an adapter alone, it becomes the other side with the adapter merged."""
    if old.tensors.keys() == new.tensors.keys():
        return old, new
    if _has_adapter_for(new, old):
        with blaming(new.label):
            return _merged(new, old, options)
    if _has_adapter_for(old, new):
        with blaming(old.label):
            return _merged(old, new, options)[::-1]
    return old, new


def _has_adapter_for(side: Side, base: Side) -> bool:
    if any(map(lora_half, side.tensors)):
        return not any(map(lora_half, base.tensors))
    # Any other method's tensors have names that its base lacks.
    is_alone = _is_saved_by_peft(side) and not _is_saved_by_peft(base)
    return is_alone and not _endings(side) <= _endings(base)


def _is_saved_by_peft(side: Side) -> bool:
    return paths.segments(_file_of(side))[-1].startswith("adapter_model")


def _file_of(side: Side) -> str:
    return getattr(next(iter(side.tensors.values()), None), "path", "")


def _endings(side: Side) -> set[tuple[str, ...]]:
    return {tuple(without_peft(name).split(".")[-2:]) for name in side.tensors}


def _merged(adapter: Side, base: Side, options: CompareOptions) -> tuple[Side, Side]:
    stored = {name: adapter.tensors[name] for name in options.kept(adapter.tensors)}
    layers = find_layers(stored)
    factors = {name: stored.pop(name) for layer in layers for name in layer.names}
    whole = {without_peft(n): t for n, t in stored.items() if ".original_module." not in n}
    holds_its_base = layers and all(whole.keys() & layer.weight_names for layer in layers)
    is_alone = _is_saved_by_peft(adapter) or not holds_its_base
    if not (configs := read_configs(path) if is_alone and (path := _file_of(adapter)) else {}):
        if _endings(adapter) & _endings(base):  # There is still something to compare.
            return base, replace(adapter, notes=[*adapter.notes, _UNMERGED])
        cause = f"this is an adapter, and its scaling is unknown without its {CONFIG}"
        raise FormatError(f"{cause}; {_GIVE_THE_FOLDER}")
    if strange := [name for name in whole if "lora" in name.lower() or name.endswith(".alpha")]:
        cause = "is no part of LoRA as peft saves it. Files of kohya and LyCORIS are not modelled"
        raise FormatError(f"{some(strange, 2)} {cause}")

    before, after, targets, notes = _laid_over(base, whole, layers)
    votes = Counter(
        layer.is_transposed(after[name]) for name, layer in targets.items() if layer.is_in_a_block
    )
    for name, layer in targets.items():
        config, module = _config_of(layer, configs, options.key)
        if (is_transposed := layer.is_transposed(after[name])) is None:
            # peft stores the layout of its last layer alone, so a square weight follows the others.
            is_transposed = votes[True] > votes[False] or (
                config.is_transposed and not votes[False]
            )
        after |= layer.shifted(name, after, config.scale(module, layer.rank), is_transposed)
    note = (
        f"a LoRA adapter of {counted(len(targets), 'layer')}. The figures are those of merging it "
        f"into {base.label}, which is taken for its base."
    )
    notes = [*adapter.notes, note, *notes]
    return replace(base, tensors=before), replace(
        adapter, tensors=after, notes=notes, factors=factors
    )


def _laid_over(
    base: Side, whole: Mapping[str, AnyTensor], layers: Sequence[Layer]
) -> tuple[dict[str, AnyTensor], dict[str, AnyTensor], dict[str, Layer], list[str]]:
    """The base before and after what the adapter saved whole, and each layer by its weight."""
    find, before = Targets(base.tensors).find, dict(base.tensors)
    after = before | {find(name) or name: tensor for name, tensor in whole.items()}
    for name in after.keys() - before.keys():
        if (table := _tied_table(name, after[name].shape, base)) is not None:
            before[name] = table
    targets, absent = {}, []
    for layer in layers:
        name = next(filter(None, map(find, layer.weight_names)), layer.weight_names[0])
        if name not in after and (table := _tied_table(name, layer.size, base)) is not None:
            after[name] = table
        if name in after and name not in targets:
            before.setdefault(name, after[name])
            targets[name] = layer
        else:
            absent.append(layer)
    # A diffusers adapter may also cover another component of the pipeline.
    others = {*map(_component, absent)} - {*map(_component, targets.values())}
    if absent and (not targets or others != {*map(_component, absent)}):
        raise FormatError(
            f"{base.label} has no weights for {some([layer.module for layer in absent], 3)}. If it "
            "is this adapter's base, and its names change on loading, pass the loaded model"
        )
    notes = [f"its layers under {some(sorted(others))} are left out, as the base lacks them."]
    return before, after, targets, notes * bool(others)


def _component(layer: Layer) -> str:
    return layer.module.partition(".")[0]


def _config_of(
    layer: Layer, configs: Mapping[str, LoraConfig], key: str | None
) -> tuple[LoraConfig, str]:
    """And the layer's name as that configuration knows it."""
    if (component := _component(layer)) in configs:
        return configs[component], layer.module.removeprefix(f"{component}.")
    if config := configs.get(key or "") or configs.get(""):
        return config, layer.module
    raise FormatError(f"its header gives no scaling for {layer.module!r}")


def _tied_table(name: str, size: Sequence[int], base: Side) -> AnyTensor | None:
    """Savers leave out a head that is tied to the embedding."""
    tables = (t for n, t in base.tensors.items() if kind_of(n) == "embedding")
    # A classifier can have the shape of a table of token types.
    is_tied = is_head(name) and len(size) == 2 and size[0] >= LEAST_TOKENS
    return next((t for t in tables if tuple(t.shape) == tuple(size)), None) if is_tied else None
