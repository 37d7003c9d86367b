"""Fails unless a release's tag agrees with the version, the changelog and the release's fixtures."""

import argparse
import re
import runpy
import sys
from pathlib import Path


def problems(tag: str, root: Path) -> list[str]:
    version = runpy.run_path(str(root / "engine/paceline/version.py"))["__version__"]
    changelog = (root / "CHANGELOG.md").read_text(encoding="utf-8")
    newest = re.search(r"^## (\S+)", changelog, re.MULTILINE)
    found = []
    if tag != f"v{version}":
        found.append(f"the tag is {tag}, but the version is {version}")
    if not newest or newest[1] != version:
        found.append(f"the first section of CHANGELOG.md must be ## {version}")
    if not (root / "harness/tests/releases" / version / "names.txt").exists():
        found.append(f"harness/tests/releases/{version}/ must hold the release's fixtures")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag", help="such as v0.1.0")
    found = problems(parser.parse_args().tag, Path(__file__).resolve().parents[1])
    for problem in found:
        print(problem, file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
