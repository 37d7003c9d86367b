"""The runner's entry points: `collect_*` while a server is up, and `score_fidelity` once all have stopped."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

from paceline_bench.accuracy.completions import Unsupported
from paceline_bench.accuracy.fidelity import FidelityCheck
from paceline_bench.accuracy.generations import NO_PENALTIES, generate_all
from paceline_bench.accuracy.reference import score_sequences
from paceline_bench.accuracy.stored import Generations, Questions, read_samples, write_samples
from paceline_bench.accuracy.tool_calls.scoring import run_cases
from paceline_bench.checkpoints.locate import load_vocabulary, model_config, model_json, weights_path
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.results.records import DTYPES, PassInfo, Record, Sample, read_records, write_record
from paceline_bench.results.remarks import NOT_SCORED, Remark, has_code
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest, ToolCallsTest


def collect_answers(
    test: AccuracyTest, server: Server, info: PassInfo, folder: Path, tokenizer: str | None
) -> None:
    """Run an accuracy test: put its scores in `info`, and store its questions in the run's folder."""

    def run() -> Questions:
        from paceline_bench.accuracy.scores import run_task  # lm-eval is slow to import.

        return run_task(test, replace(server, model=weights_path(tokenizer)) if tokenizer else server, info)

    _store_samples_or_failure(run, info, folder)


def collect_tool_calls(test: ToolCallsTest, server: Server, info: PassInfo, folder: Path) -> None:
    """Run a `tool_calls` test: put its scores in `info`, and store its replies in the run's folder."""
    _store_samples_or_failure(lambda: run_cases(test, server, info), info, folder)


def collect_generations(test: FidelityTest, server: Server, info: PassInfo, folder: Path) -> None:
    """Store a server's generations for a fidelity test. Its row is invalid until `score_fidelity` has run."""

    def run() -> Generations:
        engine_without_sweep = info.cell.engine.partition("[")[0]
        generations = Generations(
            reference=info.cell.model,
            limits=test.limits.get(info.cell.engine) or test.limits.get(engine_without_sweep),
            timed_samples=test.timed_samples,
            generations=generate_all(test, server, info.notes),
        )
        info.problems.append(Remark.of(NOT_SCORED, "The reference has not scored this yet."))
        return generations

    _store_samples_or_failure(run, info, folder)


def _store_samples_or_failure(
    run: Callable[[], Questions | Generations], info: PassInfo, folder: Path
) -> None:
    try:
        samples = run()
    except Unsupported as reason:
        info.skipped = _sentence(reason)
    except BadInput as error:
        info.problems.append(Remark.of("test_could_not_run", _sentence(error)))
    except ServerError as error:
        info.problems.append(Remark.of("request_failed", _sentence(error)))
        info.measured["unanswered"] = True
    except Exception as error:  # A reply of an unforeseen shape must not end the whole run.
        info.problems.append(Remark.of("test_failed", f"The test failed: {error!r}."))
    else:
        write_samples(folder, info.cell.id, samples)


def score_fidelity(folder: Path) -> None:
    """Judge every fidelity record that is waiting for the reference, loading each model once."""
    records = read_records(folder)
    waiting_by_model = defaultdict(list)
    for record in records:
        if has_code(record.info.problems, NOT_SCORED):
            waiting_by_model[record.info.cell.model].append(record.info)
    for model, waiting in waiting_by_model.items():
        try:
            judged = _judge(folder, model, [info.model_copy(deep=True) for info in waiting], records)
        except Exception as error:  # Whatever it was, the timed rows must still be reported.
            problem = Remark.of(NOT_SCORED, f"The reference has not scored this: {error}")
            judged = [info.model_copy(update={"problems": [problem]}) for info in waiting]
        for info in judged:
            write_record(folder, Record(info))


def _judge(folder: Path, model: str, passes: list[PassInfo], records: list[Record]) -> list[PassInfo]:
    checks = []
    for info in passes:
        info.problems = [problem for problem in info.problems if problem.code != NOT_SCORED]
        timed_replies = _timed_replies(info, records)
        if timed_replies and _has_default_penalty(model):
            note = "Timed replies were not checked: the model asks for a penalty."
            info.notes.append(Remark.of("timed_replies_not_checked", note))
            timed_replies = []
        check = FidelityCheck(
            info=info,
            stored=read_samples(folder, info.cell.id, Generations),
            tokenizer=load_vocabulary(model).tokenizer,
            dtype=_server_dtype(info, model),
            timed=timed_replies,
        )
        checks.append(check)
    sequences = chain.from_iterable(check.sequences() for check in checks)
    may_widen = all(check.dtype != "float32" for check in checks)
    reference = score_sequences(weights_path(model), sequences, may_widen)
    for check in checks:
        check.judge(reference)
    return passes


def _server_dtype(info: PassInfo, model: str) -> str:
    """Return the dtype that the server states, or else the checkpoint's."""
    config = model_config(model) or {}
    candidates = (info.server.dtype, config.get("dtype"), config.get("torch_dtype"))
    names = (str(candidate).lower() for candidate in candidates)
    return next((DTYPES[name] for name in names if name in DTYPES), "float32")


def _timed_replies(info: PassInfo, records: list[Record]) -> list[Sample]:
    """Return the replies that the same engine gave in timed tests, taking from each of its cells in turn."""

    def setup(of: PassInfo) -> tuple[object, ...]:
        return of.cell.engine, of.cell.model, of.server.dtype, of.server.quantization

    by_cell: dict[str, list[Sample]] = defaultdict(list)
    for other in (record.info for record in records):
        if setup(other) == setup(info) and other.cell.endpoint == "completions":
            by_cell[other.cell.id] += other.samples
    return [sample for turn in zip_longest(*by_cell.values()) for sample in turn if sample]


def _has_default_penalty(model: str) -> bool:
    defaults = model_json(weights_path(model), "generation_config.json", download=False) or {}
    return any(defaults.get(name) not in (None, neutral) for name, neutral in NO_PENALTIES.items())


def _sentence(error: Exception) -> str:
    """Word an error as a sentence. Only an article is capitalised, since other openings may be paths."""
    text = str(error).rstrip(".")
    return f"{text[0].upper()}{text[1:]}." if text.startswith(("the ", "a ")) else f"{text}."
