"""What ``report --json`` prints, for one run and for two."""

from math import isnan
from typing import Any

from ckpt_callbacks._record.differences import Differences
from ckpt_callbacks._record.history import History

_CURVES = (
    *("learning_fraction", "update_rate", "value_update_rate", "relative_update"),
    *("max_delta", "mean_delta", "trainable_fraction"),
)


def run_json(run: History) -> dict[str, Any]:
    tally, layers = run.tally, run.layers
    return {
        "schema": 1,
        **_overview(run),
        "outcome": run.verdict.outcome.to_dict(),
        "tensors": {
            name: {
                **facts._asdict(),
                "layer": layers.labels[layers.row_of[name]],
                "checks_learning": int(tally.tensors["checks_learning"][column]),
                "last_learned_step": tally.last_learned(column)[0],
            }
            for column, (name, facts) in enumerate(run.tensors.items())
        },
        "checks": [
            {key: check[key] for key in ("step_before", "step", "before", "after", "notes")}
            for check in run.checks
        ],
        "curves": {
            group: {name: [None if isnan(v) else v for v in own[name].tolist()] for name in _CURVES}
            for group, own in run.curves.items()
        },
    }


def differences_json(found: Differences) -> dict[str, Any]:
    return {
        "schema": 1,
        "conclusive": not found.doubt,
        "summary": found.summary,
        "findings": [finding.to_dict() for finding in found.findings],
        "layers": [pace.to_dict() for pace in found.paces.worst_first],
        "notes": found.notes,
        "errors": found.damage,
        "runs": [_overview(run) for run in found.runs],
    }


def _overview(run: History) -> dict[str, Any]:
    verdict, latest = run.verdict, run.record.latest if run.record else None
    return {
        "record": run.record and run.record.path,
        "verdict": verdict.level,
        "summary": verdict.summary,
        "ended": verdict.ended,
        "first_step": verdict.first_step,
        "step": verdict.step,
        "findings": [finding.to_dict() for finding in run.findings],
        "notes": run.notes,
        "errors": [*run.damage, *run.skipped],
        "source": latest and latest.source,
        "options": run.options,
        "watched": latest and latest.watched,
        "device": latest.device.to_dict() if latest and latest.device else None,
    }
