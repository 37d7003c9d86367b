"""Rewrite the generated blocks of the README and docs/ from results/ and from the code."""

import argparse
import sys
from pathlib import Path

from ci.docs.blocks import PageError, regenerate
from ci.docs.generators import GENERATORS
from ci.docs.pages import all_pages


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.docs", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="by default, all")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if a file is stale")
    options = parser.parse_args()
    stale: dict[Path, str] = {}
    for page in options.pages or all_pages():
        try:
            stale |= regenerate(page.resolve(), GENERATORS)
        except (PageError, OSError) as error:
            print(error, file=sys.stderr)
            return 2
    for path, text in stale.items():
        if not options.check:
            path.write_text(text, encoding="utf-8")
        print(f"{'stale' if options.check else 'wrote'}: {path}")
    return int(options.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
