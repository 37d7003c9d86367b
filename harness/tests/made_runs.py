"""Run folders with made-up timings, written and summarised by the harness's own code."""

import numpy as np

from paceline_bench.accuracy.stored import Question, Questions, write_samples
from paceline_bench.results.records import (
    CellInfo,
    PassInfo,
    Record,
    ServerFacts,
    write_record,
)
from paceline_bench.results.remarks import Remark
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.rows import Manifest, Provenance, write_manifest
from paceline_bench.results.statistics import wilson_interval
from paceline_bench.results.summary import summarize, write_summary


def requests(count=8, tpot=0.02, ttft=0.1, prompt=100, output=11, at_once=1, failed=0, jitter=0.0):
    """Make requests in waves of `at_once`. Each wave is sent as the one before it ends."""
    rng = np.random.default_rng(0)
    sent = np.arange(count) // at_once * (ttft + tpot * (output - 1)) * (1 + 1e-9)
    first = sent + ttft * rng.lognormal(0, jitter, count)
    gaps = tpot * rng.lognormal(0, jitter, (count, output - 1))
    end, each = first + gaps.sum(1), np.ones(count, int)
    return Requests(
        **dict.fromkeys(("due", "ready", "taken", "sent"), sent),
        **dict.fromkeys(("input_tokens", "wanted_input"), prompt * each),
        **dict.fromkeys(("output_tokens", "wanted_output"), output * each),
        **dict.fromkeys(("cached_tokens", "group"), 0 * each),
        first=first,
        last=end,
        end=end,
        estimated=np.zeros(count, bool),
        error=np.array(["http_500"] * failed + [""] * (count - failed)),
        gap_counts=(output - 1) * each,
        gaps=gaps.ravel(),
    )


class MadeRun:
    def __init__(self, folder, repeats=3, **provenance):
        self.folder, self.repeats, self.cells = folder, repeats, []
        suite = {"repeats": repeats, "percentiles": [99]} | provenance.pop("suite", {})
        usual = {"name": "made", "started": "2026-01-01T00:00:00+00:00", "command": "bench run made.json"}
        self.run = Provenance(**usual | provenance, suite=suite)

    def cell(self, engine, case, kind, **fields):
        test = case.partition("/")[0]
        self.cells.append(
            CellInfo(
                id=f"{engine}/{case}",
                case=case,
                engine=engine,
                test_name=test,
                type=kind,
                model="m",
                **fields,
            )
        )
        return self.cells[-1]

    def timed(
        self,
        engine,
        case="chat",
        tpots=(0.02, 0.0201, 0.0199),
        headline="median_tpot_ms",
        notes=(),
        measured=(),
        **shape,
    ):
        swept = {"concurrency": shape.get("at_once", 1)}
        cell = self.cell(engine, case, "serving", endpoint="completions", headline=[headline], swept=swept)
        server = ServerFacts(kind="openai", device="cpu", command=["serve", engine])
        for repeat, tpot in enumerate(tpots[: self.repeats]):
            info = PassInfo(
                cell=cell,
                repeat=repeat,
                server=server,
                notes=list(map(Remark.from_version_1, notes)),
                measured=dict(measured),
            )
            write_record(self.folder, Record(info, requests(tpot=tpot, **shape)))
        return self

    def scored(self, engine, right, reply="42", prompt_tokens=10):
        cell, share = self.cell(engine, "quiz", "accuracy"), float(np.mean(right))
        score = {"value": share, "interval": wilson_interval(share, len(right)), "higher_is_better": True}
        measured = {"task": "quiz", "score": share, "score_metric": "acc,none", "scores": {"acc,none": score}}
        measured |= {"questions": len(right), "asked_through": "completions", "chat_template": "none"}
        write_record(self.folder, Record(PassInfo(cell=cell, measured=measured)))
        same = {"task": "quiz", "target": "42", "reply": reply, "answer": reply, "cut": False}
        questions = [
            Question(doc_id=n, doc_hash=str(n), prompt=f"Q{n}", score=ok, prompt_tokens=prompt_tokens, **same)
            for n, ok in enumerate(right)
        ]
        write_samples(self.folder, cell.id, Questions(questions=questions))
        return self

    def failed_fidelity(self, engine):
        measured = {"mean_error": 0.5, "error_limit": 0.01, "top1_agreement": 0.6, "held_to": "bfloat16"}
        info = PassInfo(
            cell=self.cell(engine, "fidelity", "fidelity"),
            measured=measured,
            problems=[Remark.of("far_off", "Far off.")],
        )
        write_record(self.folder, Record(info))
        return self

    def write(self):
        write_manifest(self.folder, Manifest(run=self.run, cells=self.cells))
        write_summary(self.folder, summarize(self.folder))
        return self.folder
