"""Load plugins: the model families and weight formats that other packages register as entry points."""

from importlib.metadata import entry_points
from typing import Any

from paceline.config import ConfigError


def load_plugin(group: str, name: str) -> Any:
    """Import an entry point and return its object, or None if no installed package has it."""
    for plugin in entry_points(group=group, name=name):
        try:
            return plugin.load()
        except Exception as error:  # importing it may raise anything
            raise ConfigError(f"the plugin {plugin.value} for {name} fails: {error!r}") from error
    return None
