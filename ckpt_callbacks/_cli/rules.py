"""``ckpt-callbacks rules``: what a finding means and how to fix it."""

import textwrap
from typing import Annotated

import typer

from ckpt_callbacks._cli.console import refusing_bad_input
from ckpt_callbacks._rules.catalog import RULES, SECTIONS, require_rule
from ckpt_callbacks._rules.rule import Rule

_WIDTH = 100


def rules(
    name: Annotated[str | None, typer.Argument(help="A rule's name, as in a finding.")] = None,
) -> None:
    """List the rules, or explain one."""
    if name is not None:
        with refusing_bad_input():
            require_rule(name)
    typer.echo(rule_list() if name is None else rule_text(RULES[name]))


def rule_list() -> str:
    width = max(map(len, RULES))
    lines = []
    for title, rules in SECTIONS.items():
        lines += [title, *(f"  {rule.name:<{width}}  {rule.summary}" for rule in rules), ""]
    return "\n".join([*lines, "`ckpt-callbacks rules NAME` explains one."])


def rule_text(rule: Rule) -> str:
    paragraphs = [
        filled(f"{rule.name}: {rule.summary}"),
        filled(rule.meaning),
        f"Example:\n{textwrap.indent(rule.example, '    ')}",
        *(filled(f"{label}: {text}") for label, text in rule_facts(rule)),
        f'To switch it off: severity={{"{rule.name}": "off"}}',
    ]
    return "\n\n".join(paragraphs)


def rule_facts(rule: Rule) -> list[tuple[str, str]]:
    level = f"{rule.level.rstrip('.')}."
    return [("Level", level), ("Fix", rule.fix), ("When to switch it off", rule.off_when)]


def filled(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
