"""The README, CONTRIBUTING.md and docs/, as a Markdown reader sees them."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    kind: str  # What follows the opening fence.
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    found = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [Block(page, token.map[0] + 1, token.info.strip(), token.content) for token in found]


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def spans(page):
    """The code within sentences and tables."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline(page))
    return list(filter(None, targets))


def anchors(page):
    """Those that GitHub gives the headings."""
    tokens = _tokens(page)
    titles = (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open")
    words = ("".join(child.content for child in title.children).lower() for title in titles)
    return {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in words}


def policy(name):
    """One of the permission policies that the manual links to."""
    return json.loads((ROOT / f"docs/policies/{name}.json").read_text())
