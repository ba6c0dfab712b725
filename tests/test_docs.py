"""The README and the manual: their snippets run, and their links lead somewhere.

A page's ```python blocks run in order as one script, in an empty folder. A ```py block is a
fragment, which only has to compile.
"""

import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.scripts import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    """Every Markdown token, inline ones included."""
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, language):
    """(Lines before the code, code) for each fenced block in this language."""
    fences = (token for token in tokens(page) if token.type == "fence")
    return [(fence.map[0] + 1, fence.content) for fence in fences if fence.info == language]


def run_snippets(page):
    script = ""
    for start, code in blocks(page, "python"):
        script += "\n" * (start - script.count("\n")) + code  # tracebacks give the page's lines
    # Not the page's own name, since a torch.py would shadow the library.
    path = Path(f"snippets_of_{page.stem}.py")
    path.write_text(script, encoding="utf-8")
    return run(sys.executable, path)


def anchors(page):
    """Of its headings, by GitHub's rules."""
    parsed = list(tokens(page))
    titles = (parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page):
    for token in tokens(page):
        urls = [token.attrs[key] for key in ("href", "src") if key in token.attrs]
        if token.type.startswith("html"):
            urls += re.findall(r'(?:href|src|srcset)="([^"]*)"', token.content)
        for url in urls:
            if not (parts := urlsplit(url)).scheme:
                target = page.parent / unquote(parts.path) if parts.path else page
                yield url, target, unquote(parts.fragment)


def broken_links(page):
    return [
        url
        for url, target, anchor in relative_links(page)
        if not target.exists()
        or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


def pages(language=None):
    chosen = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages("python")
def test_snippets_run(page):
    run_snippets(page)


@pages("py")
def test_fragments_compile(page):
    for start, code in blocks(page, "py"):
        compile("\n" * start + code, page, "exec")


@pages()
def test_links_and_images_resolve(page):
    assert broken_links(page) == []


def test_readme_links_to_every_page():
    linked = {target for _, target, _ in relative_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_blocks_share_a_namespace_and_a_failure_gives_the_line_on_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```py\nx = 1\n```\n\n```python\n1 / x\n```\n")
    with pytest.raises(AssertionError, match=r"(?s)line 10.*ZeroDivisionError"):
        run_snippets(page)


def test_missing_files_and_headings_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `fail_on` option\n\n"
        "[a](page.md#the-fail_on-option) [b](https://example.org/x) `[c](code.md)`\n"
        '[d](gone.md) ![e](gone.png) [f](#gone) <img src="gone.svg">\n'
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#gone", "gone.svg"]
