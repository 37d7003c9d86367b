"""The `bench` command. Each module of `commands/` defines a subcommand, in a function named after it."""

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
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = getattr(module, found.name)
        # Passed explicitly, since click would shorten the docstring to fit on one line.
        summary = command.__doc__.partition("\n")[0]
        app.command(found.name, short_help=summary, **getattr(module, "SETTINGS", {}))(command)
    return app


def main() -> None:
    # SIGTERM is handled like Ctrl-C, so that servers are stopped and finished passes summarised.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app()(prog_name="bench")
    except (BadInput, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
