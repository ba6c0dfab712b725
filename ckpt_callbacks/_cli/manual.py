"""The rules' explanations, for the terminal and for docs/rules.md."""

from __future__ import annotations

import re
import textwrap

from ckpt_callbacks._rules.catalog import RULES, SECTIONS
from ckpt_callbacks._rules.rule import Rule

_WIDTH = 100
# Calls, flags and snake_case names, which Markdown would otherwise read as emphasis.
_CODE = re.compile(r"`[^`]*`|(?:\.?\w[\w.]*\((?:[^()]|\([^()]*\))*\)|\w+_\w*(?:=\w+)?|--[a-z-]+)")


def rule_list() -> str:
    width = max(map(len, RULES))
    lines = []
    for title, rules in SECTIONS.items():
        lines += [title, *(f"  {rule.name:<{width}}  {rule.summary}" for rule in rules), ""]
    return "\n".join([*lines, "`ckpt-callbacks rules NAME` explains one."])


def rule_text(rule: Rule) -> str:
    paragraphs = [
        _filled(f"{rule.name}: {rule.summary}"),
        _filled(rule.meaning),
        f"Example:\n{textwrap.indent(rule.example, '    ')}",
        *(_filled(f"{label}: {text}") for label, text in _facts(rule)),
        f'To switch it off: severity={{"{rule.name}": "off"}}',
    ]
    return "\n\n".join(paragraphs)


def rules_markdown() -> str:
    blocks = ["| Rule | What it means |\n|---|---|"]
    blocks[0] += "".join(
        f"\n| [`{rule.name}`](#{rule.name}) | {_marked(rule.summary)} |" for rule in RULES.values()
    )
    for title, rules in SECTIONS.items():
        blocks.append(f"## {title}")
        for rule in rules:
            facts = (f"- **{label}:** {_marked(text)}" for label, text in _facts(rule))
            blocks += [
                f"### {rule.name}",
                _filled(_marked(f"{rule.summary} {rule.meaning}")),
                f"```text\n{rule.example}\n```",
                "\n".join(_filled(fact, indent="  ") for fact in facts),
            ]
    return "\n\n".join(blocks)


def _facts(rule: Rule) -> list[tuple[str, str]]:
    level = f"{rule.level.rstrip('.')}."
    return [("Level", level), ("Fix", rule.fix), ("When to switch it off", rule.switch_off)]


def _marked(text: str) -> str:
    return _CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)


def _filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
