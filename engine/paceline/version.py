"""The version. It is written here because the package may run without being installed."""

__version__ = "0.2.0"
