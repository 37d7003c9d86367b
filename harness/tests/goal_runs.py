"""Runs of a suite with a goal, on servers that exist only as a formula for their speed."""

import numpy as np
from made_runs import requests

from paceline_bench.accuracy.stored import Question, Questions, write_samples
from paceline_bench.goal.summary import with_recommendations
from paceline_bench.results.records import PassInfo, Record, ServerFacts, write_record
from paceline_bench.results.rows import Hardware
from paceline_bench.results.statistics import wilson_interval
from paceline_bench.results.summary import summarize, write_summary
from paceline_bench.runner.cells import by_launch, expand
from paceline_bench.runner.manifest import begin_run, resume_run
from paceline_bench.runner.search import Search
from paceline_bench.runner.starts import server_starts
from paceline_bench.suite.schema import Suite

CHAT = {"name": "chat", "type": "serving", "concurrency": 4, "slo": {"ttft_ms": 200}}
QUIZ = {"name": "quiz", "type": "accuracy"}
START_S = 10


def goal_suite(sweeps, *tests, goal=(), **top):
    """`sweeps` has each engine's sweep, by its name."""
    goal = dict(goal)
    return Suite.model_validate(
        {
            "model": "m",
            "engines": {name: {"kind": "vllm", "sweep": sweep} for name, sweep in sweeps.items()},
            "tests": list(tests or [CHAT]),
            "goal": ({} if "minimize" in goal else {"maximize": "output_throughput"}) | goal,
            "repeats": 3,
        }
        | top
    )


class FormulaRun:
    """`speed(cell)` gives the arguments of `made_runs.requests`, and `score(cell)` an accuracy."""

    def __init__(self, folder, suite, speed, score=None, noise=0.002, seed=0):
        self.folder, self.suite, self.speed, self.score, self.noise = folder, suite, speed, score, noise
        self.rng, self.starts, self.cells = np.random.default_rng(seed), [], expand(suite)

    def run(self, max_starts=None):
        suite, folder = self.suite, self.folder
        if (folder / "run.json").exists():
            manifest = resume_run(folder, suite, self.cells, Hardware())
        else:
            manifest = begin_run(folder, suite, self.cells, set(), Hardware())
        starts = server_starts(suite, by_launch(self.cells, list(suite.engines)))
        if suite.goal.searches:
            starts = Search(
                suite=suite,
                goal=suite.goal,
                run=manifest.run,
                folder=folder,
                cells=self.cells,
                skipped=set(),
                score_fidelity=lambda cells: None,
                say=lambda text: None,
                clock=lambda: START_S * len(self.starts),
            ).starts()
        for passes in filter(None, starts):
            if len(self.starts) == max_starts:
                break
            self.starts.append(passes)
            for cell, repeat in passes:
                write_record(folder, self.record(cell.info, repeat))
        write_summary(folder, summary := with_recommendations(summarize(folder), folder))
        return summary

    def record(self, cell, repeat):
        server = ServerFacts(kind="vllm", command=["serve", cell.engine], log=f"{len(self.starts)}.log")
        info = PassInfo(cell=cell, repeat=repeat, server=server)
        if cell.type == "accuracy":
            return self.scored(info)
        shape = {"count": 20, "at_once": cell.swept.get("concurrency") or 4, "ttft": 0.1} | self.speed(cell)
        info.notes = shape.pop("notes", [])
        slowdown = self.rng.lognormal(0, self.noise)
        return Record(info, requests(**shape | {key: slowdown * shape[key] for key in ("tpot", "ttft")}))

    def scored(self, info):
        share = self.score(info.cell)
        score = {"value": share, "interval": wilson_interval(share, 100), "higher_is_better": True}
        info.measured = {"score": share, "score_metric": "acc", "scores": {"acc": score}, "questions": 100}
        same = {"task": "quiz", "target": "42", "reply": "42", "answer": "42", "cut": False}
        questions = [
            Question(doc_id=n, doc_hash=str(n), prompt="Q", score=n < 100 * share, prompt_tokens=9, **same)
            for n in range(100)
        ]
        write_samples(self.folder, info.cell.id, Questions(questions=questions))
        return Record(info)
