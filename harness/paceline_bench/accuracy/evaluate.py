"""What the runner calls: `collect` while a server is up, and `score` once all have stopped."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

from paceline_bench.accuracy.completions import Unsupported
from paceline_bench.accuracy.fidelity import FidelityCheck
from paceline_bench.accuracy.generations import generate_all
from paceline_bench.accuracy.reference import score_sequences
from paceline_bench.accuracy.stored import Generations, Questions, read_samples, samples_path, write_samples
from paceline_bench.checkpoints.locate import load_vocabulary, model_config, model_json, weights_path
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.results.records import DTYPES, PassInfo, Record, Sample, read_records, write_record
from paceline_bench.suite.accuracy import AccuracyTest, FidelityTest

UNSCORED = "The reference has not scored this"


def collect(
    test: AccuracyTest | FidelityTest,
    server: Server,
    info: PassInfo,
    folder: Path,
    tokenizer: str | None,
) -> None:
    """Runs a test and fills in `info`. A fidelity row stays invalid until `score` has judged it."""
    samples_path(folder, info.cell.id).unlink(missing_ok=True)
    try:
        if isinstance(test, AccuracyTest):
            from paceline_bench.accuracy.scores import run_task

            asked = replace(server, model=weights_path(tokenizer)) if tokenizer else server
            samples: Questions | Generations = run_task(test, asked, info)
        else:
            samples = Generations(
                reference=info.cell.model,
                limits=test.limits.get(info.cell.engine)
                or test.limits.get(info.cell.engine.partition("[")[0]),
                timed_samples=test.timed_samples,
                generations=generate_all(test, server, info.notes),
            )
            info.problems.append(f"{UNSCORED} yet.")
    except Unsupported as reason:
        info.skipped = _sentence(reason)
    except BadInput as error:
        info.problems.append(_sentence(error))
    except ServerError as error:
        info.problems.append(_sentence(error))
        info.measured["unanswered"] = True
    except Exception as error:  # a reply of an unforeseen shape must not end the run
        info.problems.append(f"The test failed: {error!r}.")
    else:
        write_samples(folder, info.cell.id, samples)


def score(folder: Path) -> None:
    """Judges every fidelity record that waits for it, loading each reference model once."""
    records = read_records(folder)
    waiting = defaultdict(list)
    for record in records:
        if any(problem.startswith(UNSCORED) for problem in record.info.problems):
            waiting[record.info.cell.model].append(record.info)
    for infos in waiting.values():
        try:
            judged = _judge(folder, [info.model_copy(deep=True) for info in infos], records)
        except Exception as error:  # whatever it was, the timed rows must still be written
            judged = [info.model_copy(update={"problems": [f"{UNSCORED}: {error}"]}) for info in infos]
        for info in judged:
            write_record(folder, Record(info))


def _judge(folder: Path, infos: list[PassInfo], records: list[Record]) -> list[PassInfo]:
    checks = []
    for info in infos:
        stored = read_samples(folder, info.cell.id, Generations)
        info.problems = [problem for problem in info.problems if not problem.startswith(UNSCORED)]
        # A server that states no dtype is taken to run in the checkpoint's.
        config = model_config(stored.reference) or {}
        named = (info.server.dtype, config.get("dtype"), config.get("torch_dtype"), "float32")
        dtype = next(DTYPES[name] for name in (str(name).lower() for name in named) if name in DTYPES)
        timed = _timed(info, records)
        if timed and _penalises_by_default(stored.reference):
            info.notes.append("Timed replies were not checked: the model asks for a repetition penalty.")
            timed = []
        tokenizer = load_vocabulary(stored.reference).tokenizer
        checks.append(FidelityCheck(info, stored, tokenizer, dtype, timed))
    reference = score_sequences(
        weights_path(stored.reference), chain.from_iterable(check.sequences() for check in checks)
    )
    for check in checks:
        check.judge(reference)
    return infos


def _timed(info: PassInfo, records: list[Record]) -> list[Sample]:
    """The engine's timed replies, taken from each of its cells in turn."""

    def served(one: PassInfo) -> tuple[object, ...]:
        return one.cell.engine, one.cell.model, one.server.dtype, one.server.quantization

    by_cell: dict[str, list[Sample]] = defaultdict(list)
    for other in (record.info for record in records):
        if served(other) == served(info) and other.cell.endpoint == "completions":
            by_cell[other.cell.id] += other.samples
    return [sample for turn in zip_longest(*by_cell.values()) for sample in turn if sample]


def _penalises_by_default(model: str) -> bool:
    defaults = model_json(weights_path(model), "generation_config.json", download=False) or {}
    return defaults.get("repetition_penalty") not in (None, 1)


def _sentence(error: Exception) -> str:
    text = str(error).rstrip(".")
    return f"{text[0].upper()}{text[1:]}." if text.startswith(("the ", "a ")) else f"{text}."
