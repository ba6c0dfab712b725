import os
from contextlib import closing
from pathlib import Path

import pytest
import torch

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._compare import CompareOptions, Series


def saved(step, name="w"):
    path = f"ckpt-step{step}"
    torch.save({name: torch.full((4,), float(step))}, path)
    return open_checkpoint(path)


def test_each_is_compared_with_the_baseline_even_after_its_deletion():
    with closing(Series(CompareOptions(), min_steps=10)) as series:
        reports = []
        for step in (0, 5, 10, 19, 25):
            reports.append(series.add(saved(step)))
            Path(f"ckpt-step{step}").unlink()
    spans = [report and (report.step_before, report.summary.max_delta) for report in reports]
    assert spans == [None, None, (0, 10), None, (10, 15)]


@pytest.mark.parametrize(("spoilt", "survivor"), [(1, 10), (10, 1)])
def test_it_goes_on_from_the_side_that_is_sound(spoilt, survivor):
    with closing(Series(CompareOptions())) as series:
        series.add(saved(1))
        second = saved(10)
        Path(f"ckpt-step{spoilt}").write_bytes(b"overwritten")
        with pytest.raises(CheckpointError, match=f"ckpt-step{spoilt}:"):
            series.add(second)
        assert series.add(saved(20)).step_before == survivor


def test_it_follows_a_model_whose_names_all_changed():
    with closing(Series(CompareOptions())) as series:
        series.add(saved(1))
        with pytest.raises(CheckpointError, match="in common"):
            series.add(saved(2, "renamed"))
        assert series.add(saved(3, "renamed")).step_before == 2


def test_every_checkpoint_ends_up_closed():
    checkpoints = [saved(step) for step in (0, 1, 10)]
    with closing(Series(CompareOptions(), min_steps=5)) as series:
        for checkpoint in checkpoints:
            series.add(checkpoint)
    for checkpoint in checkpoints:
        with pytest.raises(CheckpointError):
            checkpoint.tensors["w"].read(0, 4)


def test_a_baseline_that_is_written_again_is_still_compared():
    with closing(Series(CompareOptions())) as series:
        series.add(saved(1))
        os.utime("ckpt-step1", (1, 1))
        saved(1).close()
        assert series.add(saved(3)).summary.max_delta == 2
