"""`bench gate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline_bench.errors import BadInput, repeated

if TYPE_CHECKING:
    from paceline_bench.gates.file import Gate

Repeatable = list[str] | None
DEFAULT_ENGINE = "paceline"


def gate(
    file: Annotated[Path, typer.Argument(help="A gate's YAML file, or a .txt list of them.")],
    engine: Annotated[
        str, typer.Option(help="A kind of server, or the URL of a running one.")
    ] = DEFAULT_ENGINE,
    model: Annotated[str | None, typer.Option(help="Use this model in place of the gate's.")] = None,
    tp_size: Annotated[int | None, typer.Option(min=1, help="Tensor parallel size.")] = None,
    flags: Annotated[
        Repeatable, typer.Option("--set", metavar="KEY=VALUE", help="A flag of the server; repeatable.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's repository run its own code.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Questions per task.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Examples per prompt.")] = None,
    data_file: Annotated[
        Repeatable, typer.Option(metavar="SPLIT=PATH", help="Local data for the task.")
    ] = None,
    include_path: Annotated[Path | None, typer.Option(help="A folder of custom tasks.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the samples and reports. By default runs/gate-TIME."),
    ] = None,
    junit: Annotated[Path | None, typer.Option(help="For the JUnit XML. By default DIR/junit.xml.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Always on: a skipped check fails.")] = False,
    record: Annotated[
        bool, typer.Option("--record", help="Write a new gate from the scores of transformers.")
    ] = False,
    task: Annotated[Repeatable, typer.Option(help="With --record: a task of the new gate.")] = None,
) -> None:
    """Check accuracy against vLLM-style gate files. Exits 1 unless every check passes."""
    from paceline_bench.gates.checks import checks_table, explanations
    from paceline_bench.gates.file import gate_paths, read_gate
    from paceline_bench.gates.run import gate_suite, ignored_keys, run_gates
    from paceline_bench.outputs.folders import run_folder
    from paceline_bench.suite.overrides import parse_setting
    from paceline_bench.table import one_line

    overrides = {"limit": limit, "num_fewshot": num_fewshot, "include_path": include_path}
    if record:
        from paceline_bench.gates.record import gate_to_record, record_gate

        if engine != DEFAULT_ENGINE or tp_size or flags or out or junit:
            raise BadInput(
                "--record starts no server, and takes no --engine, --tp-size, --set, --out or --junit"
            )
        unmeasured, file = gate_to_record(file, model, task or [])
        file = record_gate(_with_overrides(unmeasured, overrides, data_file or []), file, trust_remote_code)
        print(f"{file}:\n{file.read_text(encoding='utf-8')}")
        return
    if task:
        raise BadInput("--task goes with --record")
    server_flags = dict(map(parse_setting, flags or []))
    if tp_size:
        server_flags["tensor_parallel_size"] = tp_size
    runs = []
    for path in dict.fromkeys(gate_paths(file)):
        settings = _with_overrides(read_gate(path, default_model=model), overrides, data_file or [])
        suite = gate_suite(path.stem, settings, engine, model, server_flags, trust_remote_code)
        if ignored := ignored_keys(settings, suite):
            typer.echo(one_line(f"{path}: ignoring {', '.join(ignored)}"), err=True)
        runs.append((settings, suite))
    with run_folder(out, "gate") as folder:
        junit = junit or folder / "junit.xml"
        checks = run_gates(runs, folder, junit)
    checks_table(checks).print()
    for line in explanations(checks):
        print(line)
    print(f"JUnit XML: {junit}\nSamples and reports: {folder}")
    raise typer.Exit(0 if all(check.outcome == "passed" for check in checks) else 1)


def _with_overrides(settings: "Gate", overrides: dict[str, Any], data_files: list[str]) -> "Gate":
    """Apply the options of the command line that replace keys of a gate's file."""
    pairs = [text.partition("=") for text in data_files]
    if not all(split and path for split, _, path in pairs):
        raise BadInput("--data-file: write SPLIT=PATH, such as test=gsm8k/test.jsonl")
    if twice := repeated(split for split, *_ in pairs):
        raise BadInput(f"--data-file names the split {twice[0]} twice")
    if pairs and len(settings.tasks) > 1:
        raise BadInput(
            "--data-file needs a gate of one task; with more, give each its data_files in the file"
        )
    if pairs:
        settings.tasks[0].data_files = {split: Path(path).expanduser() for split, _, path in pairs}
    return settings.model_copy(update={key: value for key, value in overrides.items() if value is not None})
