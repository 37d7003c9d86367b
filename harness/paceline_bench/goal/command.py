"""Writes a server's stored launch as a line for a shell."""

import re
import shlex

from paceline_bench.results.records import ServerFacts

EXPANDED = re.compile(r"(^~(?=/|$)|\$\{\w+\})")
"""How a run stores the home folder, and a value that came from the environment."""


def shell_command(server: ServerFacts) -> str | None:
    """Return the command that starts the server. Its other processes come first, in the background."""
    if not server.command:
        return None
    variables = [f"{shlex.quote(name)}={_quoted(value)}" for name, value in server.env.items()]
    parts = [" ".join([*map(_quoted, words), "&"]) for words in server.parts.values()]
    return "\n".join([*parts, " ".join([*variables, *map(_quoted, server.command)])])


def _quoted(word: str) -> str:
    """Quote a word, so that the shell expands `~` and `${NAME}` and nothing else."""
    pieces = EXPANDED.split(word)
    pieces[0::2] = [shlex.quote(text) if text else "" for text in pieces[0::2]]
    pieces[1::2] = ['"$HOME"' if name == "~" else f'"{name}"' for name in pieces[1::2]]
    return "".join(pieces) or "''"
