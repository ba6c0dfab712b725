"""One adapted layer: its factors, and the weight that they make of the base's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ckpt_callbacks._compare.tensors import AnyTensor, Shifted, Transposed, count, is_matrix
from ckpt_callbacks._core.model.names import without_peft
from ckpt_callbacks._core.model.roles import is_head, lora_half
from ckpt_callbacks._core.text import shape
from ckpt_callbacks._files.faults import FormatError

# As peft writes it, and as diffusers rewrites it.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora(?:_(?P<table>embedding_)?[AB]|(?:_linear_layer)?\.(?:down|up))"
    r"(?:\.(?P<leaf>weight|bias))?"
)


@dataclass
class Layer:
    module: str
    is_table: bool
    factors: dict[str, AnyTensor] = field(default_factory=dict)  # lora_a, lora_b, perhaps bias
    names: list[str] = field(default_factory=list)  # of those, as stored

    @property
    def weight_names(self) -> list[str]:
        return [f"{self.module}.weight", f"{self.module}.in_proj_weight"]

    @property
    def size(self) -> tuple[int, ...]:
        """Of B times A: the outputs, then the inputs."""
        a, b = self.factors.get("lora_a"), self.factors.get("lora_b")
        is_pair = a is not None and b is not None and is_matrix(a) and is_matrix(b)
        if a is None or b is None or not is_pair or count(b) != b.shape[0] * a.shape[0]:
            raise FormatError(f"the A and B of {self.module!r} are missing, empty or do not fit")
        return b.shape[0], *a.shape[1:]

    @property
    def rank(self) -> int:
        return self.factors["lora_a"].shape[0]

    def is_transposed(self, weight: AnyTensor) -> bool | None:
        """Whether the weight has its inputs first, as GPT-2's has. None where it is square."""
        if len(size := self.size) > 2 or self.is_table:
            return self.is_table
        return None if size == size[::-1] else tuple(weight.shape) == size[::-1]

    @property
    def is_in_a_block(self) -> bool:
        return not (self.is_table or is_head(self.weight_names[0])) and len(self.size) == 2

    def shifted(
        self, name: str, weights: Mapping[str, AnyTensor], scale: float, is_transposed: bool
    ) -> dict[str, AnyTensor]:
        """The weight called ``name`` with this layer merged, and its bias if that changes too."""
        weight, size = weights[name], self.size
        if not is_matrix(weight) or weight.dtype.itemsize < 2:
            raise FormatError(f"the base's {name!r} is quantised; give the base in full precision")
        if tuple(weight.shape) != (size[::-1] if is_transposed else size):
            raise FormatError(
                f"it changes {name!r} by {shape(size)} values, but the base's is "
                f"{shape(weight.shape)}. It is for another model, or for a grouped convolution"
            )
        a, b = self.factors["lora_a"], self.factors["lora_b"]
        left, right = (Transposed(a), Transposed(b)) if is_transposed else (b, a)
        shifted: dict[str, AnyTensor] = {name: Shifted(weight, left, right, scale)}
        if (bias := self.factors.get("bias")) is not None:
            name = name.removesuffix("weight") + "bias"
            if name not in weights or weights[name].shape != bias.shape:
                raise FormatError(f"it has a lora_bias for {self.module!r}, whose base has no bias")
            shifted[name] = Shifted(weights[name], bias, torch.ones(1, 1), scale)
        return shifted


def find_layers(tensors: Mapping[str, AnyTensor]) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for name, tensor in tensors.items():
        if "lora" in name and (match := _FACTOR.fullmatch(without_peft(name))):
            layer = layers.setdefault(match["module"], Layer(match["module"], bool(match["table"])))
            layer.factors["bias" if match["leaf"] == "bias" else lora_half(name) or ""] = tensor
            layer.names.append(name)
    return list(layers.values())
