"""Where the manual's pages are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def all_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
