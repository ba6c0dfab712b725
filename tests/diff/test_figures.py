import json
import math

import numpy as np
import pytest
import torch

from ckpt_callbacks._core.figures import (
    Fingerprint,
    GroupFigures,
    Total,
    extrapolate,
    merge,
    reshaped,
)
from ckpt_callbacks._diff.measure import measure
from tests.diff.reference import assert_right, expected, figures_of, measured, random_tensor

BEFORE = random_tensor((100,), torch.float32)
AFTER = torch.cat([BEFORE[:40], BEFORE[40:99] + 0.25, torch.tensor([math.nan])])
PARTS = list(zip(BEFORE.split([40, 0, 7, 53]), AFTER.split([40, 0, 7, 53]), strict=True))


def test_pieces_merge_into_the_whole():
    assert_right(figures_of(merge(measure(PARTS)), AFTER), BEFORE, AFTER)


def test_a_group_counts_tensors_and_weighs_values():
    rows = measure(PARTS)
    group = GroupFigures.of(rows, [figures_of(row, AFTER) for row in rows])
    wanted = {**expected(BEFORE, AFTER), "tensors": 4, "changed": 2, "update_rate": 0.5}
    assert {key: group[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)
    assert group.exact


def test_an_empty_group_is_strict_json():
    group = json.loads(json.dumps(GroupFigures.of(measure([]), []).to_dict(), allow_nan=False))
    assert (group["tensors"], group["update_rate"], group["max_delta"]) == (0, None, None)


def test_weight_decay_has_a_cosine_of_minus_one():
    figures = measured(BEFORE, BEFORE * 0.75)
    assert (figures.cosine, figures.relative_update) == pytest.approx((-1, 0.25))


def test_another_shape_has_changed_and_keeps_its_magnitudes():
    before, after = torch.full((2,), 3.0), torch.tensor([1.0, -2.0, math.inf])
    row = reshaped(*measure([(before, before), (after, after)]))
    figures = figures_of(row, after, before)
    assert (figures.changed, figures.max_delta, figures.dtype_before) == (True, None, "float32")
    assert (figures.mean_abs_before, figures.mean_abs_after, figures.nonfinite_after) == (3, 1.5, 1)


def estimate(sample, changed=True, nonfinite_after=0, threshold=0):
    before, after = Fingerprint(0, 0), Fingerprint(int(changed), nonfinite_after)
    return extrapolate(sample, 1000, before, after, threshold)


def test_a_sample_scales_to_its_tensor():
    before, after = BEFORE[:50], AFTER[:50]
    (sample,) = measure([(before, after)])
    np.testing.assert_allclose(
        estimate(sample), measure([(before.repeat(20), after.repeat(20))])[0], rtol=1e-5
    )
    assert sample[Total.VALUES] == 50


@pytest.mark.parametrize(
    ("known", "different", "changed"),
    [
        ({}, 1, 1),
        ({"changed": False}, 0, 0),
        ({"threshold": 0.1}, 1, 0),
        ({"threshold": 0.1, "nonfinite_after": 3}, 3, 3),
    ],
)
def test_a_fingerprint_overrules_a_still_sample(known, different, changed):
    row = estimate(measure([(BEFORE, BEFORE)])[0], **known)
    assert (row[Total.DIFFERENT], row[Total.CHANGED]) == (different, changed)
