"""Soaks a server of its own in every kind of request. Run it as `python -m ci.soak`."""
