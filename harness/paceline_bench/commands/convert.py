from pathlib import Path
from typing import Annotated

import typer

from paceline_bench.errors import BadInput


def convert(
    sources: Annotated[
        list[Path], typer.Argument(help="A run's folder, or vLLM's result files or their folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR")],
    engine: Annotated[str, typer.Option(help="The engine that vLLM's files measured.")] = "vllm",
    model: Annotated[str, typer.Option(help="The model, for files that do not name it.")] = "unknown",
) -> None:
    """Write a run as vLLM's result files, or read vLLM's result files into a run."""
    from paceline_bench.results.rows import read_summary
    from paceline_bench.results.summary import write_summary
    from paceline_bench.vllm_compat.result_files import export, read_results

    if (out / "summary.json").exists():
        raise BadInput(f"{out} already holds a run; choose another --out")
    if len(sources) == 1 and (sources[0] / "summary.json").exists():
        summary = read_summary(sources[0])
        written = export(summary, out)
        typer.echo(f"Wrote the {len(written)} valid timed rows of {len(summary.rows)} to {out}")
        return
    files = [
        file
        for source in sources
        for file in (sorted(source.glob("*.json")) if source.is_dir() else [source])
    ]
    if not (files := [file for file in files if not file.name.endswith(".pytorch.json")]):
        raise BadInput(f"{sources[0]} holds neither a run nor result files")
    summary = read_results(files, engine, model)
    write_summary(out, summary)
    typer.echo(f"Wrote {len(summary.rows)} rows to {out / 'summary.json'}")
