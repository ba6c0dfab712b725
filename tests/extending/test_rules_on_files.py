"""Users' rules in ``compare()``, and what ``@rule`` takes and gives."""

import pickle
from functools import partial

import pytest
import torch

from ckpt_callbacks import ParamUpdateMonitor, ParamUpdateWarning, compare
from ckpt_callbacks._record.states import judge_tensors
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


async def _later(check):
    pass


class Limit:
    def __init__(self, limit):
        self.limit = limit

    @rule("too-far")
    def too_far(self, check, factor=1):
        return _above(factor * self.limit, check)


def test_one_function_can_serve_two_rules():
    def moves(check):
        yield [], "Yes."

    report = moved(1, rules=[rule("a")(moves), rule("b", level="info")(moves)])

    assert found(report) == [("a", "warning", None), ("b", "info", None)]


def test_a_method_can_be_a_rule():
    own = pickle.loads(pickle.dumps(Limit(0.5).too_far))

    assert [finding.names for finding in moved(1, rules=[own]).findings] == [["head.weight"]]
    assert own(moved(1), factor=10) == []


@pytest.mark.parametrize("answer", ["Too big.", True])
def test_a_returned_answer_is_explained(answer):
    with pytest.warns(ParamUpdateWarning, match=f"`yield names, message`, and it gave {answer!r}"):
        moved(1, rules=[rule("mine")(lambda check: answer)])


def test_a_page_still_shows_that_a_named_tensor_did_not_move():
    report = moved(0, rules=[yielding([(["body.weight", "head.weight"], "Both.")])])

    assert [each.state.word for each in judge_tensors(report)] == ["flagged", "frozen"]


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
        ("ok", "`yield names, message`, and it gave 'ok'"),
        ((["head.weight"], None), "`yield names, message`"),
        ((["head.weight"], "Yes.", "A fix."), "`yield names, message`"),
        (([torch.ones(1)], "Yes."), "names as text, not Tensor"),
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
        (lambda: rule("mine")("text"), TypeError, "must be callable"),
        (lambda: rule(" "), ValueError, "a name of one line"),
        (lambda: rule("a\nb"), ValueError, "a name of one line"),
        (lambda: rule("no-gradient"), ValueError, "is a built-in rule"),
        (lambda: rule("mine", level="fatal"), ValueError, "level must be"),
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
        (
            {"rules": [rule("mine")(partial(_above))]},
            TypeError,
            "missing a required argument: 'check'",
        ),
        ({"rules": [rule("mine")(partial(_later))]}, TypeError, "it is async"),
        ({"rules": "no-gradient"}, TypeError, "not 'no-gradient'"),
        ({"rules": [always, rule("always")(print)]}, ValueError, "two rules called 'always'"),
        ({"rules": [always], "severity": {"allways": "off"}}, ValueError, "Did you mean 'always'"),
        ({"severity": {"always": "off"}}, ValueError, "no rule called 'always'"),
    ],
)
def test_a_bad_option_fails_at_once(take, options, error, complaint):
    with pytest.raises(error, match=complaint):
        take(**options)


@pytest.mark.parametrize("on_check", ["print", _above, _later, lambda: None, always])
def test_on_check_must_take_one_check(on_check):
    with pytest.raises(TypeError, match="on_check must be a plain function of one check"):
        ParamUpdateMonitor(on_check=on_check)
