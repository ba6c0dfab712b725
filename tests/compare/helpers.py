import copy

import pytest
import torch
from safetensors.torch import save_file

from ckpt_callbacks import compare

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def tiny(family, task="ForCausalLM", **sizes):
    import transformers

    config = getattr(transformers, f"{family}Config")(**(SIZES | HEADS | sizes))
    return getattr(transformers, family + task)(config)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def tuned(weights, size=1e-3):
    """Stands in for a fine-tune: every real value moves a little."""
    return {
        name: t + size * torch.randn_like(t) if t.is_floating_point() else t.clone()
        for name, t in weights.items()
    }


def saved(weights, path):
    save_file({name: t.clone().contiguous() for name, t in weights.items()}, path)
    return path


def found(before, after, **options):
    return [(f.rule, f.severity) for f in compare(before, after, **options).findings]


def finding(report, rule):
    (only,) = (each for each in report.findings if each.rule == rule)
    return only


def assert_figures(figures, old, new, rel=1e-4):
    """Against float64."""
    old, delta = old.detach().double(), new.detach().double() - old.detach().double()
    expected = [delta.abs().max(), delta.abs().mean(), delta.norm() / old.norm()]
    measured = [figures.max_delta, figures.mean_delta, figures.relative_update]
    if not old.any():
        del expected[-1], measured[-1]
    assert measured == pytest.approx([float(each) for each in expected], rel=rel)
