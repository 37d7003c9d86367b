"""Finds a page's generated blocks, and fills each in again.

A block is `<!-- KIND DECLARATION -->`, the generated text, and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from paceline_bench.errors import nearest

END = "<!-- end -->"
CODE_OR_BLOCK = re.compile(
    r"^```.*?^```|`[^`\n]+`"  # A block that is quoted as code is only an example.
    r"|(?P<opening><!--\s*(?P<kind>[\w-]+)(?P<declaration>.*?)-->)"
    rf"(?P<rest>(?:(?!<!--).)*{END})?",
    re.DOTALL | re.MULTILINE,
)


class PageError(Exception):
    """A block that cannot be generated. The message starts with its file and line."""


@dataclass
class Block:
    page: Path
    declaration: str
    files: dict[Path, str] = field(default_factory=dict)
    """Any other file that the generator found stale, such as a chart, with its new text."""


Generator = Callable[[Block], str]


def regenerate(page: Path, generators: Mapping[str, Generator]) -> dict[Path, str]:
    """Return the new text of the page, and of the files that it shows, for those that are stale."""
    old = page.read_text(encoding="utf-8")
    stale: dict[Path, str] = {}

    def fill(match: re.Match[str]) -> str:
        if not (kind := match["kind"]):
            return match[0]
        try:
            if kind not in generators:
                raise ValueError(f"no kind of block is called {kind!r}{nearest(kind, generators)}")
            if not match["rest"]:
                raise ValueError(f"the block has no {END}")
            text = generators[kind](Block(page, match["declaration"], stale))
        except (ValueError, yaml.YAMLError) as error:
            line = old.count("\n", 0, match.start()) + 1
            raise PageError(f"{page}:{line}: {error}") from error
        starts_line = old[match.start() - 1 : match.start()] in ("", "\n")
        padding = "\n\n" if starts_line else ""
        return f"{match['opening']}{padding}{text}{padding}{END}"

    new = CODE_OR_BLOCK.sub(fill, old)
    return stale | ({page: new} if new != old else {})
