import pytest
import torch

from tests.cli.weights import adapter, save, strict_json, transformer

NAN, INF = float("nan"), float("inf")


def test_golden(run, golden):
    tensors = transformer(10) | {"attn.mask": torch.tensor([0, -INF]), "steps": torch.tensor(10)}
    tensors["embed.weight"] = tensors["embed.weight"].bfloat16()
    save(tensors, "step10.pt")
    result = run("inspect step10.pt")
    golden("inspect", result.stdout)
    assert result.exit_code == 0
    golden("inspect_show", run("inspect step10.pt --show mask --show layers.2").stdout)
    assert all(name in run("inspect step10.pt --all").stdout for name in tensors)


def test_json(run):
    weight = torch.tensor([[1, -3], [NAN, INF]], dtype=torch.float16)
    save({"fc.weight": weight, "fc.bias": torch.zeros(2)}, "step7.safetensors")
    content = strict_json(run("inspect step7.safetensors --json").stdout)
    assert (content["schema"], content["step"], list(content["categories"])) == (1, 7, ["linear"])
    assert content["summary"] == {
        "tensors": 2,
        "all_zero": 1,
        "values": 6,
        "bytes": 16,
        "nonfinite": 2,
        "nans": 1,
        "mean_abs": 1.0,
        "max_abs": 3.0,
    }
    assert content["dtypes"]["float16"]["mean_abs"] == 2.0
    assert [(f["rule"], f["names"]) for f in content["findings"]] == [("non-finite", ["fc.weight"])]


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [("fc.weight", INF, 1), ("fc.bias", INF, 1), ("causal_mask", -INF, 0), ("causal_mask", NAN, 1)],
)
def test_only_masks_may_hold_inf(run, name, value, status):
    save({name: torch.tensor([0, value])}, "model.pt")
    assert run("inspect model.pt").exit_code == status
    assert run("inspect model.pt --fail-on never").exit_code == 0


@pytest.mark.parametrize(
    ("path", "moved", "status"),
    [("step5.pt", 0, 1), ("adapter.pt", 0, 1), ("step0.pt", 0, 0), ("step5.pt", 5, 0)],
)
def test_an_untrained_adapter_fails_unless_it_is_of_step_0(run, path, moved, status):
    save(adapter(moved), path)
    result = run(f"inspect {path}")
    assert (result.exit_code, "adapter-untrained" in result.stdout) == (status, bool(status))


def test_it_says_which_model_it_chose(run):
    save({"model": transformer(1), "ema": adapter(1)}, "both.pt")
    content = strict_json(run("inspect both.pt --json").stdout)
    assert (content["key"], content["other_keys"]) == ("model", ["ema"])
    assert "24 tensors" in run("inspect both.pt --key ema").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [("absent.pt", "absent.pt"), ("a.pt --ignore *", "no tensors"), ("a.pt --show x", "--show")],
)
def test_bad_input(run, flags, words):
    save(transformer(1), "a.pt")
    result = run(f"inspect {flags}")
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True)
