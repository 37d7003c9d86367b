"""Workloads: the requests that a timed test sends, and their arrival times."""
