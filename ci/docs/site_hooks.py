"""MkDocs hooks that lay the site out like the repository, and read Markdown as GitHub does."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

SOURCES = ("README.md", "CHANGELOG.md", "docs/*", "results/*/report.md", "results/*.json", "results/*.jsonl")
TABLE_LINE = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`]*`")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    of_theme = [each for each in files if each.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(root).as_posix() for pattern in SOURCES for path in root.glob(pattern))
    return Files([*of_theme, *(File(path, str(root), config.site_dir, False) for path in paths)])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri.startswith("results/"):  # Its tables would crowd the manual out of a search.
        page.meta["search"] = {"exclude": True}
    return TABLE_LINE.sub(_unescape_pipes_in_code, markdown)


def _unescape_pipes_in_code(line: re.Match[str]) -> str:
    """In a table's code span GitHub needs a backslash before a pipe, and Python-Markdown would show it."""
    return CODE_SPAN.sub(lambda span: span[0].replace(r"\|", "|"), line[0])
