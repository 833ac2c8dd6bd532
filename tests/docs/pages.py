"""The manual's pages, found anew on each run, and the code in them."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
RECIPES = ROOT / "docs/recipes.md"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "bash", "console")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(*languages, pages=PAGES):
    return [
        Block(page, found.string.count("\n", 0, found.start(2)) + 1, dedent(found[2]))
        for page in pages
        for found in FENCE.finditer(page.read_text())
        if found[1] in languages
    ]


def prose(page):
    return FENCE.sub("", page.read_text())
