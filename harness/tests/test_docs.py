import re
from pathlib import Path

from markdown_it import MarkdownIt  # rich's parser

ROOT = Path(__file__).parents[2]
PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text())
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def links(page):
    parts = (child for token in PAGES[page] for child in token.children or [])
    return [link for part in parts if (link := part.attrs.get("href") or part.attrs.get("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = PAGES[page]
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = (page.parent / name).resolve() if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    relative = [(page, link) for page in PAGES for link in links(page) if "://" not in link]
    assert len(relative) > len(PAGES)
    assert [f"{page.name}: {link}" for page, link in relative if not resolves(page, link)] == []


def test_the_readmes_table_has_every_page():
    listed = re.findall(r"\(docs/(.+?)\)", (ROOT / "README.md").read_text().partition("## Documentation")[2])
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("docs/*.md"))
