"""The links between the Markdown files."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from helpers import ROOT
from markdown_it import MarkdownIt

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """GitHub's name for a heading is its text in lower case, with hyphens and no punctuation."""
    tokens = tokens_of(page)
    headings = [tokens[i + 1] for i, each in enumerate(tokens) if each.type == "heading_open"]
    texts = ["".join(part.content for part in each.children) for each in headings]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def broken_links(page):
    parts = [part for token in tokens_of(page) for part in token.children or ()]
    links = [part.attrs[key] for part in parts for key in ("href", "src") if key in part.attrs]
    return [link for link in map(unquote, links) if not resolves(page, urlsplit(link))]


def resolves(page, link):
    if link.scheme:
        return True
    target = page.parent / link.path if link.path else page
    return target.exists() and (not link.fragment or link.fragment in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#c) ![3](b.png) `[4](code.md)`\n")
    assert broken_links(page) == ["a.md#c", "b.png"]
