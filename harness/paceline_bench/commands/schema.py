"""`bench schema`"""

import json

import typer


def schema() -> None:
    """Print the JSON Schema of suite files, for editors and validators."""
    from paceline_bench.suite.schema import Suite

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    typer.echo(json.dumps(dialect | Suite.model_json_schema(), indent=1))
