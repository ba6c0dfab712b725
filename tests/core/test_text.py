import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_callbacks._core.text import collapse, listed

SEGMENTS = [
    "0",
    "1",
    "2",
    "4",
    "10",
    "01",
    "lora_A",
    "lora_B",
    "q_proj",
    "v_proj",
    "a_b_c",
    "a_c",
    "w",
]


def expand(line):
    if not (braces := re.search(r"\{([^{}]*)\}", line)):
        return [line]
    options = []
    for option in braces[1].split(","):
        low, dash, high = option.partition("-")
        options += map(str, range(int(low), int(high) + 1)) if dash else [option]
    head, tail = line[: braces.start()], line[braces.end() :]
    return [name for option in options for name in expand(head + option + tail)]


@given(
    st.sets(st.lists(st.sampled_from(SEGMENTS), min_size=1, max_size=3).map(".".join), max_size=60)
)
def test_collapsed_names_expand_to_exactly_the_originals(names):
    assert sorted(name for line in collapse(names) for name in expand(line)) == sorted(names)


@pytest.mark.parametrize(
    "line",
    ["h.{0-5}.attn.c_attn.lora_{A,B}.default.weight", "layers.{0-2,7}.{q,v}_proj.{weight,bias}"],
)
def test_regular_names_fold_into_one_line(line):
    assert collapse(expand(line)) == [line]


def test_a_long_list_is_cut_and_control_characters_stay_text():
    lines = listed(["\x1b[2Jname", *(f"{letter}.{letter}" for letter in "abcdefghij")], most=3)
    assert lines == "  \\x1b[2Jname\n  a.a\n  b.b\n  ... and 8 more like these"
