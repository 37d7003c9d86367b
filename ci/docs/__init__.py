"""Writes the generated parts of the README and docs/, and builds the site. See docs/contributing.md."""
