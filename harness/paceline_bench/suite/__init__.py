"""The suite file: its schema, how each type of test runs, and which of its settings a run may store."""
