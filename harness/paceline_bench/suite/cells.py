"""Expands a suite's sweeps into cells: one test, with one value for each setting, on one server."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline_bench.engines.kind import find_kind
from paceline_bench.errors import BadInput, repeated
from paceline_bench.results.records import GENERATING, CellInfo
from paceline_bench.suite.fields import MAX_CELLS, T, as_list
from paceline_bench.suite.overrides import VARIABLE
from paceline_bench.suite.placement import EngineSettings
from paceline_bench.suite.schema import Engine, ServingTest, Suite, Test, TimedTest
from paceline_bench.suite.workload import DATASETS, SWEPT_LENGTHS, Spread


@dataclass
class Launch:
    """Equal launches share one server."""

    name: str
    engine: Engine
    """With the suite's, the test's and the sweep's settings merged in."""
    model: str

    @property
    def weights(self) -> str:
        return self.engine.model or self.model

    @property
    def parts(self) -> dict[str, "Launch"]:
        return {
            name: Launch(f"{self.name}.{name}", Engine(**dict(part)), self.model)
            for name, part in (self.engine.parts or {}).items()
        }

    @property
    def port_names(self) -> set[str]:
        """The blanks that each stand for one port in all of its processes."""
        written = re.findall(r"\{(\w+_port)\}", self.engine.model_dump_json())
        return {*written, *(f"{name}_port" for name in self.parts)}

    @property
    def unset(self) -> list[str]:
        """Environment variables that the engine refers to and that have no value."""
        key = self.engine.api_key.get_secret_value() if self.engine.api_key else ""
        return sorted({match[1] for match in VARIABLE.finditer(self.engine.model_dump_json() + key)})


@dataclass
class Cell:
    info: CellInfo
    launch: Launch
    test: Test
    """With no lists left to sweep."""
    tokenizer: str


def _within_limit(items: Iterable[T]) -> list[T]:
    if len(found := list(itertools.islice(items, MAX_CELLS + 1))) > MAX_CELLS:
        raise BadInput(f"the suite has more than {MAX_CELLS:,} cells: shorten its lists, or split it")
    return found


def _combinations(axes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    combined = _within_limit(itertools.product(*map(as_list, axes.values())))
    return (dict(zip(axes, values, strict=True)) for values in combined)


def _plain(value: Any) -> Any:
    if isinstance(value, Spread):
        shape = "lognormal({:g},{:g}):".format(*value.lognormal) if value.lognormal else ""
        return f"{shape}{value.min}-{value.max}"
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _label(values: dict[str, Any]) -> str:
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return ",".join(f"{key}={value}" for key, value in shown.items())


def _launches(suite: Suite, test: Test, model: str) -> Iterator[tuple[Launch, dict[str, Any]]]:
    for name in (name for name in suite.engines if test.engines is None or name in test.engines):
        engine = suite.engines[name]
        own = test.engines[name] if isinstance(test.engines, dict) else EngineSettings()
        # Where there are parts, a process with a command of its own may be a proxy, and no model server.
        common = suite.args.model_dump(exclude_none=True)
        parts = engine.parts and {
            key: part.model_copy(update={"args": ({} if part.command else common) | part.args})
            for key, part in engine.parts.items()
        }
        for swept in _combinations(engine.sweep):
            args = ({} if parts and engine.command else common) | engine.args | own.args | swept
            settings = {} if engine.url else {"args": args, "env": engine.env | own.env, "parts": parts}
            merged = engine.model_copy(update=settings | {"model": own.model or engine.model, "sweep": {}})
            yield Launch(f"{name}[{_label(swept)}]" if swept else name, merged, model), swept


def _variants(test: Test, launches: list[Launch]) -> Iterator[tuple[Test, dict[str, Any], dict[str, Any]]]:
    """Each single-valued test, its values, and those of them that tell it from the others."""
    if not isinstance(test, TimedTest):
        yield test, {}, {}
        return
    workload = test.workload
    load = {key: getattr(test, key) for key in ("qps", "concurrency", "batch_size") if hasattr(test, key)}
    if isinstance(test, ServingTest) and (test.ramp or test.qps == "trace"):
        del load["qps"]
    lengths = {key: value for key in SWEPT_LENGTHS if (value := getattr(workload, key))}
    if workload.counting is None and "counting" in DATASETS[workload.dataset]:
        may_stop = any(find_kind(launch.engine.kind).force_length is None for launch in launches)
        workload = workload.model_copy(update={"counting": may_stop and workload.forces_length})
    axes = load | lengths
    telling = [key for key in axes if key in ("qps", "concurrency") or isinstance(axes[key], list)]
    for values in _combinations(axes):
        single = workload.model_copy(update={key: values[key] for key in lengths})
        plain = {key: _plain(value) for key, value in values.items()}
        naming = {key: plain[key] for key in telling if plain[key] not in (None, "inf")}
        yield test.model_copy(update={"workload": single} | {key: values[key] for key in load}), plain, naming


def _headline(test: Test) -> list[str]:
    if not isinstance(test, TimedTest):
        return []
    if test.headline:
        return test.headline
    if test.type in ("latency", "capacity"):
        return ["avg_latency" if test.type == "latency" else "capacity_qps"]
    generates = test.endpoint in GENERATING
    if isinstance(test, ServingTest) and (test.qps != "inf" or test.ramp or test.concurrency == 1):
        return ["median_ttft_ms", "median_tpot_ms"] if generates else ["median_e2el_ms"]
    return ["output_throughput" if generates else "request_throughput"]


def _cells(suite: Suite, test: Test) -> Iterator[Cell]:
    models = test.model or suite.model or []
    for model in as_list(models):
        if not (launches := _within_limit(_launches(suite, test, model))):
            return
        for single, values, naming in _variants(test, [launch for launch, _ in launches]):
            named = ({"model": model} if isinstance(models, list) else {}) | naming
            case = f"{test.name}/{_label(named)}" if named else test.name
            slo = getattr(test, "slo", None)
            for launch, engine_values in launches:
                info = CellInfo(
                    id=f"{launch.name}/{case}",
                    case=case,
                    engine=launch.name,
                    test_name=test.name,
                    type=test.type,
                    model=model,
                    endpoint=getattr(test, "endpoint", None),
                    swept=values | engine_values,
                    headline=_headline(single),
                    slo=slo.model_dump(exclude_none=True) if slo else {},
                    price_per_hour=launch.engine.price_per_hour or suite.price_per_hour,
                )
                yield Cell(info, launch, single, suite.tokenizer or model)


def expand(suite: Suite) -> list[Cell]:
    cells = _within_limit(cell for test in suite.tests for cell in _cells(suite, test))
    if twice := repeated(cell.info.id for cell in cells):
        raise BadInput(f"{twice[0]} would run twice: a list holds a value twice. Use `repeats`")
    return cells


def by_launch(cells: list[Cell], engine_order: list[str]) -> list[list[Cell]]:
    """Cells that share a server, an engine at a time."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        settings = json.dumps(cell.launch.engine.model_dump(mode="json"), sort_keys=True)
        groups.setdefault(repr((cell.launch.name, cell.launch.model, settings)), []).append(cell)
    place = {name: index for index, name in enumerate(engine_order)}
    return sorted(groups.values(), key=lambda group: place.get(group[0].launch.name.split("[")[0], 0))
