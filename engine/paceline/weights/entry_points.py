"""What other packages add. `paceline.plugins` is what they may use."""

from importlib.metadata import entry_points
from typing import Any

from paceline.config import ConfigError


def load_plugin(group: str, name: str) -> Any:
    """None if no package has such an entry point."""
    for plugin in entry_points(group=group, name=name):
        try:
            return plugin.load()
        except Exception as error:  # importing it may raise anything
            raise ConfigError(f"the plugin {plugin.value} for {name} fails: {error!r}") from error
    return None
