"""What an installed copy holds, needs and imports. ci/check_install.sh does the whole install."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from paceline_bench.cli import build_app

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SHIPPED = {
    "paceline": "engine/paceline",
    "paceline_kernels": "kernels/paceline_kernels",
    "paceline_bench": "harness/paceline_bench",
    "paceline_bench/suites": "suites",
}
SOURCES = [path for folder in SHIPPED.values() for path in (ROOT / folder).rglob("*.py")]
BENCH = [command.name for command in build_app().registered_commands]
PACELINE = ["serve", "run-batch", "chat"]
HEAVY = {"torch", "transformers", "lm_eval", "scipy", "pandas", "matplotlib", "paceline_bench.results"}


def run_python(*words, **options):
    return subprocess.check_output([sys.executable, *words], text=True, **options)


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_finds_its_stock_suites(tmp_path):
    source, site, expected = tmp_path / "source", tmp_path / "site", set()
    for package, folder in SHIPPED.items():
        copy = shutil.copytree(ROOT / folder, source / folder)
        files = (path for path in copy.rglob("*") if path.is_file() and path.suffix != ".pyc")
        expected |= {f"{package}/{path.relative_to(copy)}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    # The working folder comes first on the path, so this is the wheel's copy and not the checkout.
    (site / "paceline_bench/suites/quickstart.json").rename(site / "paceline_bench/suites/only-here.json")
    assert run_python("-m", "paceline_bench", "check", "only-here", cwd=site).count("(serving)") == 4


@pytest.mark.slow
def test_the_dependencies_are_what_the_source_imports():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    modules = {
        name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else (a.name for a in node.names))
    }
    # vLLM is a rival in `bench kernels` where it happens to be installed; pydantic and boto3 pin their own
    # cores; PyTorch's CUDA builds bring cuda.bindings; and IPython is imported only inside a notebook.
    modules -= {*sys.stdlib_module_names, *SHIPPED, "vllm", "pydantic_core", "botocore", "cuda", "IPython"}
    extras = [
        lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("dev", "notebooks")
    ]
    declared = {
        canonicalize_name(Requirement(line).name)
        for lines in (PROJECT["dependencies"], *extras)
        for line in lines
    }
    installed = packages_distributions()
    providers = {module: set(map(canonicalize_name, installed.get(module, [module]))) for module in modules}
    assert [module for module, names in providers.items() if not names & declared] == []
    # One has no module, and of the other only a script file is read.
    assert declared - set().union(*providers.values()) <= {"opentelemetry-exporter-otlp", "plotly"}


def test_every_install_command_that_we_name_works_outside_a_checkout():
    texts = (path.read_text() for path in [*SOURCES, *ROOT.glob("docs/*.md")])
    named = {
        found
        for text in texts
        for found in re.findall(r"pip install (\S*(?:paceline|\.)\[\w+\]['\"]?)", text)
    }
    assert named == {f"'paceline[{extra}]'" for extra in PROJECT["optional-dependencies"] if extra != "dev"}


@pytest.mark.slow
@pytest.mark.parametrize(("package", "commands"), [("paceline_bench", BENCH), ("paceline", PACELINE)])
def test_help_imports_nothing_heavy(package, commands):
    code = f"""
import contextlib, sys
from {package}.cli import main
for words in {[[], *([name] for name in commands)]}:
    sys.argv[1:] = [*words, "--help"]
    with contextlib.suppress(SystemExit):
        main()
print(*sys.modules)
"""
    *helps, imported = run_python("-c", code).splitlines()
    assert sum(line.lower().startswith("usage:") for line in helps) == 1 + len(commands)
    assert HEAVY.intersection(imported.split()) == set()
