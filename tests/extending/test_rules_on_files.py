"""Users' rules in ``compare()``, and what ``@rule`` takes and gives."""

import pickle
from functools import partial

import pytest
import torch

from ckpt_callbacks import ParamUpdateMonitor, ParamUpdateWarning, compare
from ckpt_callbacks.rules import rule
from tests.extending.rules import always, broken, found, head_runs_away, yielding


def moved(head_by, **options):
    before = {"body.weight": torch.ones(4, 4), "head.weight": torch.ones(2, 4)}
    after = {"body.weight": torch.full((4, 4), 1.1), "head.weight": torch.ones(2, 4) + head_by}
    return compare(before, after, **options)


def test_a_rule_judges_a_pair():
    assert moved(0.49, rules=[head_runs_away]).findings == []

    [finding] = moved(0.51, rules=[head_runs_away]).findings

    assert finding.to_dict() == {
        "rule": "head-runs-away",
        "severity": "warning",
        "names": ["head.weight"],
        "step": None,
        "message": "The head moved by over half its size.\n  head.weight",
        "fix": "lower the head's rate.",
    }


def test_findings_of_both_kinds_come_gravest_first():
    options = {"rules": [always, head_runs_away], "expect_frozen": "body"}
    severity = {"head-runs-away": "error", "expected-frozen": "warning"}

    assert [level for _, level, _ in found(moved(1, **options))] == ["error", "warning", "info"]
    assert [name for name, *_ in found(moved(1, **options, severity=severity))] == [
        "head-runs-away",
        "expected-frozen",
        "always",
    ]


def test_a_report_says_which_rule_did_not_look():
    with pytest.warns(ParamUpdateWarning, match="(?s)'broken' raised.*ZeroDivisionError: planted"):
        report = moved(1, rules=[broken, always])

    assert found(report) == [("always", "info", None)]
    assert report.notes == ["Not checked: the rule 'broken', which raised."]


def test_a_rule_is_still_its_function():
    assert list(head_runs_away(moved(0.1))) == []
    assert next(head_runs_away(moved(1)))[0] == ["head.weight"]
    assert head_runs_away.__doc__.startswith("The head moves")


def _above(limit, check):
    return [([n], "Too far.") for n, t in check.tensors.items() if t.max_delta > limit]


def test_a_rule_can_be_made_from_any_callable_and_pickled():
    made = pickle.loads(pickle.dumps(rule("too-far")(partial(_above, 0.5))))

    assert [finding.names for finding in moved(1, rules=made).findings] == [["head.weight"]]


@pytest.mark.parametrize(
    "names",
    ["head.weight", ("head.weight",) * 2, {"head.weight": 1}, iter(["head.weight"])],
    ids=lambda names: type(names).__name__,
)
def test_names_come_in_any_collection(names):
    assert moved(1, rules=[yielding([(names, "Yes.")])]).findings[0].names == ["head.weight"]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ("ok", r"must yield \(names, message\), not 'ok'"),
        ((["head.weight"], None), r"must yield \(names, message\)"),
        ((["head.weight"], "Yes.", "A fix."), r"must yield \(names, message\)"),
        (([torch.ones(1)], "Yes."), "names of tensors as text, not Tensor"),
    ],
)
def test_a_wrong_answer_is_explained(answer, complaint):
    with pytest.warns(ParamUpdateWarning, match=complaint):
        assert moved(1, rules=[yielding([answer])]).findings == []


def test_the_users_words_stay_text():
    text = "<img src=x onerror=alert(1)>\x1b[2J</script>"
    own = yielding([(["head.weight", text], text)], name="<b>mine</b>", fix=text)

    report = moved(1, rules=[own])

    page = report.to_html()
    assert "mine" in page
    assert not any(markup in page for markup in ("<img src=x", "<b>mine", "[2J</script>"))
    assert "\x1b" not in str(report) + str(report.findings[0])


@pytest.mark.parametrize(
    ("make", "error", "complaint"),
    [
        (lambda: rule(_above), TypeError, r'as in @rule\("my-rule"'),
        (lambda: rule(" "), ValueError, "a name of one line"),
        (lambda: rule("a\nb"), ValueError, "a name of one line"),
        (lambda: rule("no-gradient"), ValueError, "is a built-in rule"),
        (lambda: rule("mine", level="fatal"), ValueError, "level must be"),
        (lambda: rule("mine")("text"), TypeError, "must be a function"),
    ],
)
def test_a_bad_rule_fails_where_it_is_written(make, error, complaint):
    with pytest.raises(error, match=complaint):
        make()


@pytest.mark.parametrize("take", [ParamUpdateMonitor, partial(moved, 1)], ids=["live", "files"])
@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"rules": [_above]}, TypeError, "decorated with ckpt_callbacks.rules.rule"),
        ({"rules": "no-gradient"}, TypeError, "not 'no-gradient'"),
        ({"rules": [always, rule("always")(print)]}, ValueError, "two rules called 'always'"),
        ({"rules": [always], "severity": {"allways": "off"}}, ValueError, "Did you mean 'always'"),
        ({"severity": {"always": "off"}}, ValueError, "no rule called 'always'"),
    ],
)
def test_a_bad_option_fails_at_once(take, options, error, complaint):
    with pytest.raises(error, match=complaint):
        take(**options)


def test_on_check_must_be_callable():
    with pytest.raises(TypeError, match="on_check must be a function"):
        ParamUpdateMonitor(on_check="print")
