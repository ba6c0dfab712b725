import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_callbacks._core.model.kinds import kind_of
from ckpt_callbacks._core.model.layers import MOST_ROWS, find_layers


def layers_of(names):
    return find_layers({name: kind_of(name) for name in names})


@pytest.mark.parametrize(
    ("modules", "prefix", "labels"),
    [
        ("wte h.0.attn h.0.mlp.0 h.0.mlp.2 h.1.attn ln_f", "", "wte h.0 h.1 ln_f"),
        ("base.model.h.0.q.lora_A base.model.h.1.q.lora_A", "base.model", "h.0 h.1"),
        ("conv1 bn1 conv2 bn2 fc", "", "conv1 bn1 conv2 bn2 fc"),
        ("0 2 10", "", "0 2 10"),
        ("net.fc", "net", "fc"),
        # Files often list names alphabetically, or by dtype first.
        ("h.1.q h.10.q h.2.q", "", "h.1 h.2 h.10"),
        ("block1 block10 block2", "", "block1 block2 block10"),
        ("wte h.10.q h.2.q h.1.q head", "", "wte h.1 h.2 h.10 head"),
        # A few stages of whole blocks are split, but experts are not blocks.
        ("s.0.b.0.attn s.0.b.0.mlp s.0.b.1.attn s.0.b.1.mlp", "s.0", "b.0 b.1"),
        ("h.0.experts.0.w1 h.0.experts.1.w1 h.1.experts.0.w1", "", "h.0 h.1"),
    ],
)
def test_rows_follow_the_model(modules, prefix, labels):
    layers = layers_of(f"{module}.weight" for module in modules.split())
    assert (layers.prefix, layers.labels) == (prefix, labels.split())


def test_what_lies_beside_a_numbered_wrappers_blocks_has_rows_of_its_own():
    blocks = [f"encoder.layer.{i}.{part}" for i in (0, 1) for part in ("attention.q", "mlp.up")]
    layers = layers_of(f"0.model.{m}.weight" for m in ("embeddings.word", *blocks, "pooler.dense"))
    assert layers.prefix == "0.model"
    assert layers.labels == ["embeddings", "encoder.layer.0", "encoder.layer.1", "pooler"]


def test_many_unnumbered_modules_are_grouped_by_their_parents():
    names = [f"{tower}.part_{i}.weight" for tower in ("text", "image") for i in range(40)]
    assert layers_of(names).labels == ["text", "image"]


def test_a_long_stack_is_folded_without_swallowing_its_neighbours():
    layers = layers_of(["wte.weight", *(f"h.{i}.weight" for i in range(980)), "head.weight"])
    assert layers.labels[:3] == ["wte", "h.{0-9}", "h.{10-19}"]
    assert layers.labels[-1] == "head"
    assert layers.labels[layers.row_of["h.517.weight"]] == "h.{510-519}"


def test_thousands_of_unrelated_names_still_fit():
    layers = layers_of(f"tensor_{i}" for i in range(5000))
    assert len(layers.labels) == MOST_ROWS
    assert layers.labels[0] == "tensor_0 … tensor_49"


SEGMENTS = st.sampled_from(["", "0", "1", "01", "10", "²", "9" * 30, "attn", "mlp", "weight"])


@given(st.lists(st.lists(SEGMENTS, min_size=1, max_size=6).map(".".join), unique=True))
def test_every_tensor_has_a_row_and_every_row_a_tensor(names):
    layers = layers_of(names)
    assert list(layers.row_of) == names
    assert set(layers.row_of.values()) == set(range(len(layers.labels)))
    assert all(name.startswith(layers.prefix) for name in names)
