"""The finding that each planted bug must give."""

from dataclasses import dataclass

BUGS = {}
ENCODER = ["encoder.0.weight", "encoder.0.bias", "encoder.2.weight", "encoder.2.bias"]
HEAD = ["head.weight", "head.bias"]
ADAPTERS = ["encoder.0.lora_A.weight", "encoder.0.lora_B.weight"]
STATISTICS = [
    f"encoder.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")
]


@dataclass
class Expected:
    rule: str
    severity: str
    names: list
    by_step: int
    says: str
    after: tuple  # milder findings that come first


def reported(rule, severity, names, by_step, says="", after=()):
    def register(scenario):
        BUGS[scenario] = Expected(rule, severity, names, by_step, says, after)
        return scenario

    return register
