"""`bench`: each module of `commands/` defines one command, as a function of the module's name."""

import importlib
import pkgutil
import signal
import sys

import typer

from paceline_bench import commands
from paceline_bench.errors import BadInput


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Benchmarks LLM servers side by side, and checks that they did the same work.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = getattr(module, found.name)
        summary = command.__doc__.partition("\n")[0]  # whole: click would cut it to the width of a line
        app.command(found.name, short_help=summary, **getattr(module, "SETTINGS", {}))(command)
    return app


def main() -> None:
    # Unwinding as on Ctrl-C stops the servers and summarises the finished cells.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app()(prog_name="bench")
    except (BadInput, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
