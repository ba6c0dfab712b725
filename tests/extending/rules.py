"""Rules as a user would write them."""

from ckpt_callbacks.rules import rule


@rule("head-runs-away", level="warning", fix="lower the head's rate.")
def head_runs_away(check):
    """The head moves by more than half its size between two checks."""
    names = [n for n, t in check.tensors.items() if "head" in n and (t.relative_update or 0) > 0.5]
    if names:
        yield names, "The head moved by over half its size."


@rule("always", level="info")
def always(check):
    yield [], "It has been asked."


@rule("broken")
def broken(check):
    yield [], "This comes before the failure."
    raise ZeroDivisionError("planted")


def yielding(*answers, name="scripted", **settings):
    """A rule that gives one list of answers at each check, and then repeats the last."""
    left = list(answers)
    return rule(name, **settings)(lambda check: left.pop(0) if len(left) > 1 else left[0])


def found(source):
    return [(finding.rule, finding.severity, finding.step) for finding in source.findings]
