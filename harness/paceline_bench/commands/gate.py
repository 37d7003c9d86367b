"""`bench gate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline_bench.errors import BadInput, repeated

if TYPE_CHECKING:
    from paceline_bench.gates.file import Gate

Several = list[str] | None


def gate(
    file: Annotated[Path, typer.Argument(help="A gate's YAML file, or a .txt list of them.")],
    engine: Annotated[str, typer.Option(help="A kind of server, or the URL of a running one.")] = "paceline",
    model: Annotated[str | None, typer.Option(help="Swaps the gate's model.")] = None,
    tp_size: Annotated[int | None, typer.Option(min=1, help="Tensor parallel size.")] = None,
    flags: Annotated[
        Several, typer.Option("--set", metavar="KEY=VALUE", help="A flag of the server.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Questions per task.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Examples per prompt.")] = None,
    data_file: Annotated[Several, typer.Option(metavar="SPLIT=PATH", help="Local data for the task.")] = None,
    include_path: Annotated[Path | None, typer.Option(help="A folder of custom tasks.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default runs/gate-TIME.")] = None,
    junit: Annotated[Path | None, typer.Option(help="By default DIR/junit.xml.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fails when a check is skipped.")] = False,
    record: Annotated[
        bool, typer.Option("--record", help="Writes a gate from transformers' scores.")
    ] = False,
    task: Annotated[Several, typer.Option(help="With --record: a task of the new gate.")] = None,
) -> None:
    """Check accuracy against vLLM-style gate files. Exits 1 when one fails."""
    from paceline_bench.accuracy.task_loading import load_task
    from paceline_bench.gates.checks import checks_table, junit_xml
    from paceline_bench.gates.file import gate_paths, read_gate
    from paceline_bench.gates.run import gate_suite, run_gate
    from paceline_bench.results.records import write_whole
    from paceline_bench.runner.folder import default_folder
    from paceline_bench.suite.overrides import parse_setting
    from paceline_bench.table import one_line

    changes = {"limit": limit, "num_fewshot": num_fewshot, "include_path": include_path}
    if record:
        from paceline_bench.gates.record import gate_to_record, record_gate

        found, file = gate_to_record(file, model, task or [])
        record_gate(_changed(found, changes, data_file or []), file)
        return print(f"{file}:\n{file.read_text(encoding='utf-8')}")
    if task:
        raise BadInput("--task goes with --record")
    settings = dict(map(parse_setting, flags or []))
    settings |= {"tensor_parallel_size": tp_size} if tp_size else {}
    # Every file and every task is read before any server starts.
    gates = {path: _changed(read_gate(path), changes, data_file or []) for path in gate_paths(file)}
    suites = [gate_suite(path.stem, each, engine, model, settings) for path, each in gates.items()]
    folder, checks = out or default_folder("gate"), []
    for each in gates.values():
        for test in map(each.test, each.tasks):
            load_task(test)
    for number, ((path, each), suite) in enumerate(zip(gates.items(), suites, strict=True), 1):
        if each.model_extra:
            typer.echo(one_line(f"{path}: ignoring {', '.join(each.model_extra)}"), err=True)
        checks += run_gate(each, suite, folder / f"{number}-{path.stem}" if len(gates) > 1 else folder)
        write_whole(junit or folder / "junit.xml", junit_xml(checks))
    checks_table(checks).print()
    remarks = [(c, word, text) for c in checks for word, text in ((c.outcome, c.why), ("warning", c.warning))]
    for line in dict.fromkeys(f"{word}: {c.gate}, {c.task}: {text}" for c, word, text in remarks if text):
        print(one_line(line).replace("passed:", "note:", 1))
    print(f"JUnit XML: {junit or folder / 'junit.xml'}\nSamples and reports: {folder}")
    outcomes = {check.outcome for check in checks}
    failing = {"failed", "error", "skipped"} if strict else {"failed", "error"}
    raise typer.Exit(1 if outcomes & failing or "passed" not in outcomes else 0)


def _changed(found: "Gate", changes: dict[str, Any], data: list[str]) -> "Gate":
    pairs = [text.partition("=") for text in data]
    if not all(split and path for split, _, path in pairs):
        raise BadInput("--data-file: write SPLIT=PATH, such as test=gsm8k/test.jsonl")
    if twice := repeated(split for split, *_ in pairs):
        raise BadInput(f"--data-file names the split {twice[0]} twice")
    if pairs and len(found.tasks) > 1:
        raise BadInput("--data-file suits a gate of one task; else give each task its data_files in the file")
    if pairs:
        found.tasks[0].data_files = {split: Path(path).expanduser() for split, _, path in pairs}
    return found.model_copy(update={key: value for key, value in changes.items() if value is not None})
