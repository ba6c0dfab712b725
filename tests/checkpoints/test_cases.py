"""Every pair that the real savers wrote, through the public function."""

import json

import pytest

from ckpt_callbacks import CheckpointError, compare
from tests.checkpoints.cases.files import SAFETENSORS_WRITES_COMPLEX


@pytest.fixture
def catalog(cases, monkeypatch):
    monkeypatch.chdir(cases)
    return json.loads((cases / "cases.json").read_text())


def test_every_pair_gives_the_known_answer(catalog):
    found, expected = {}, {}
    for case in catalog["cases"]:
        report = compare(case["a"], case["b"])
        tensors = sorted(report.tensors.items())
        found[case["name"]] = {
            "common": report.summary.tensors,
            "changed": report.summary.changed,
            "changed_names": [name for name, tensor in tensors if tensor.changed],
            "max_abs_delta": pytest.approx(report.summary.max_delta or 0.0, rel=1e-6, abs=0),
            "only_a": sorted(report.only_before),
            "only_b": sorted(report.only_after),
            "shape_mismatch": [
                name for name, t in tensors if t.shape_before not in (None, t.shape)
            ],
            "nonfinite_b": [name for name, tensor in tensors if tensor.nonfinite_after],
        }
        expected[case["name"]] = {field: case[field] for field in found[case["name"]]}
    assert len(found) == (72 if SAFETENSORS_WRITES_COMPLEX else 70)
    assert found == expected


def test_every_bad_input_is_refused_with_its_file_and_cause(catalog):
    assert len(catalog["bad"]) == 13
    for bad in catalog["bad"]:
        with pytest.raises(CheckpointError) as caught:
            compare(bad["a"], bad["b"])
        for phrase in (bad["cause"], bad["culprit"] or bad["b"]):
            assert phrase in str(caught.value), bad["name"]
