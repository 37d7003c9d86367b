"""Take the README's pictures of a stored run: its tables in a terminal, and the top of its report."""

import argparse
import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from ci.docs.pages import ROOT
from paceline_bench.report import write_reports
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.terminal import WIDTH, print_rows

TERMINAL_PAGE = """<meta charset="utf-8"><pre style="display: inline-block; margin: 0; padding: 16px 20px;
font: 13px/1.3 'DejaVu Sans Mono', monospace; color: {foreground}; background: {background}">{code}</pre>"""


def terminal_page(folder: Path) -> str:
    """Return, as HTML, the run's command and the tables that it printed at its end."""
    summary = read_summary(folder)
    os.environ.update(FORCE_COLOR="1", TERM="xterm", COLUMNS=str(WIDTH))
    with contextlib.redirect_stdout(printed := io.StringIO()):
        print_rows(summary.rows)
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.assemble(("$ ", "green"), f"bench run {summary.run.name}\n", ("…", "dim")))
    console.print(Text.from_ansi(printed.getvalue().rstrip()))
    return console.export_html(theme=MONOKAI, inline_styles=True, code_format=TERMINAL_PAGE)


def save_small(png: bytes, path: Path) -> None:
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(path, optimize=True)
    print(f"{path}: {path.stat().st_size / 1024:.0f} KiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ci.docs.pictures", description=__doc__)
    parser.add_argument("folder", type=Path, help="a run's folder, which is left as it is")
    parser.add_argument("--out", type=Path, default=ROOT / "docs", help="for terminal.png and report.png")
    parser.add_argument("--height", type=int, default=730, help="how much of the report to show, in pixels")
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("chromium is not on PATH")
    with (
        tempfile.TemporaryDirectory() as scratch,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page(viewport={"width": 1100, "height": options.height}, offline=True)
        page.set_content(terminal_page(options.folder))
        save_small(page.locator("pre").screenshot(), options.out / "terminal.png")
        copy = shutil.copytree(
            options.folder, Path(scratch, "run"), ignore=shutil.ignore_patterns("report.*")
        )
        page.goto(write_reports(copy).as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        save_small(page.screenshot(), options.out / "report.png")


if __name__ == "__main__":
    main()
