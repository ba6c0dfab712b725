"""docs/rules.md is made from the rules' own explanations. Run this module to rewrite it."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ckpt_callbacks._cli import app
from ckpt_callbacks._cli.rules import filled, rule_facts
from ckpt_callbacks._rules.catalog import RULES, SECTIONS, checked_severity

PAGE = Path(__file__).parents[2] / "docs" / "rules.md"
MARKER = "<!-- `make docs` writes the rest of this page from ckpt_callbacks/_rules. -->"
# Rule names are public, so none of these may ever go.
PUBLIC_NAMES = """
    nothing-trainable stale-optimizer not-in-optimizer unregistered-parameter no-gradient
    zero-gradient gradient-discarded never-stepped steps-skipped zero-lr precision-loss not-updating
    nothing-learning non-finite frozen-moved misspelt-freeze frozen-stats-drift expected-update
    expected-frozen rank-divergence checkpoint-incomplete checkpoint-stale slow-bf16 nothing-updated
    adapter-untrained few-updated tiny-updates decay-only keys-differ shape-changed dtype-changed
    stopped-learning frozen-mid-run not-watched trainable-differs learning-differs pace-differs
    idle-experts idle-slice untrained-rows resume-incomplete optimizer-rebuilt updated-twice
    rates-flattened gradient-not-cleared rate-too-high eps-dominates noise-gradient gradient-spike
    not-loaded tie-broken shared-weights built-in-forward copy-incomplete eval-mode replica-drift
    reinitialised blown-up
"""


# Calls, flags and snake_case names, which Markdown would otherwise read as emphasis.
_CODE = re.compile(
    r"`[^`]*`|(?:\.?\w[\w.]*\((?:[^()]|\([^()]*\))*\)|\w+_\w*(?:=\w+|=\{[^}]*\})?|--[a-z-]+)"
)


def rules_markdown():
    blocks = ["| Rule | What it means |\n|---|---|"]
    blocks[0] += "".join(
        f"\n| [`{rule.name}`](#{rule.name}) | {_marked(rule.summary)} |" for rule in RULES.values()
    )
    for title, rules in SECTIONS.items():
        blocks.append(f"## {title}")
        for rule in rules:
            facts = (f"- **{label}:** {_marked(text)}" for label, text in rule_facts(rule))
            blocks += [
                f"### {rule.name}",
                filled(_marked(f"{rule.summary} {rule.meaning}")),
                f"```text\n{rule.example}\n```",
                "\n".join(filled(fact, indent="  ") for fact in facts),
            ]
    return "\n\n".join(blocks)


def _marked(text):
    return _CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)


def current_page():
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return f"{introduction}{MARKER}\n\n{rules_markdown()}\n"


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run `make docs`"


def test_the_command_lists_every_rule():
    result = CliRunner().invoke(app, ["rules"])
    listed = [line.split()[0] for line in result.stdout.splitlines() if line.startswith("  ")]
    assert (result.exit_code, sorted(listed)) == (0, sorted(PUBLIC_NAMES.split()))


@pytest.mark.parametrize("name", RULES)
def test_the_command_explains_a_rule(name):
    result = CliRunner().invoke(app, ["rules", name])
    words, rule = " ".join(result.stdout.split()), RULES[name]
    for text in (rule.meaning, rule.example, rule.fix, rule.off_when):
        assert " ".join(text.split()) in words


def test_a_misspelt_rule_gets_the_nearest_name():
    result = CliRunner().invoke(app, ["rules", "no_gradients"])
    assert result.exit_code == 2
    assert "Did you mean 'no-gradient'?" in result.stderr
    with pytest.raises(ValueError, match=r"severity: .* Did you mean 'zero-lr'"):
        checked_severity({"zero_lr": "off"})


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
