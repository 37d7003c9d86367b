"""`bench convert`"""

from pathlib import Path
from typing import Annotated

import typer

from paceline_bench.errors import BadInput


def convert(
    sources: Annotated[
        list[Path], typer.Argument(help="A run's folder, or vLLM's result files or their folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. No file in it is replaced.")],
    engine: Annotated[str, typer.Option(help="The engine that vLLM's files measured.")] = "vllm",
    model: Annotated[str, typer.Option(help="The model, for files that do not name it.")] = "unknown",
) -> None:
    """Write a run as vLLM's result files, or read vLLM's result files into a run."""
    from paceline_bench.comparisons.measurement import measurements
    from paceline_bench.outputs.folders import holds_run, make_room, run_folder
    from paceline_bench.results.rows import read_summary
    from paceline_bench.results.summary import write_summary
    from paceline_bench.vllm_compat.result_files import export, read_results

    with run_folder(out, "convert"):
        if holds_run(out):
            raise BadInput(f"{out} already holds a run; choose another --out")
        if len(sources) == 1 and (sources[0] / "summary.json").exists():
            summary = read_summary(sources[0])
            # vLLM's tools would show a wrong engine's speed like any other.
            sound = [each.row for each in measurements(summary) if not each.failed_fidelity]
            written = export(summary.model_copy(update={"rows": sound}), out)
            typer.echo(f"Wrote the {len(written)} comparable timed rows of {len(summary.rows)} to {out}")
        else:
            summary = read_results(_result_files(sources), engine, model)
            make_room(out)
            write_summary(out, summary)
            typer.echo(f"Wrote {len(summary.rows)} rows to {out / 'summary.json'}")


def _result_files(sources: list[Path]) -> list[Path]:
    """Return each file once, without hidden files and the copies that vLLM writes for PyTorch's dashboard."""
    listed = (
        file
        for source in sources
        for file in (sorted(source.glob("[!.]*.json")) if source.is_dir() else [source])
    )
    files = {file.resolve(): file for file in listed if not file.name.endswith(".pytorch.json")}
    if not files:
        raise BadInput(f"{sources[0]} holds neither a run nor result files")
    return list(files.values())
