"""Expands a suite's sweeps into cells: one test, with one value for each setting, on one server."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.support import launch_for_test
from paceline_bench.errors import BadInput, repeated
from paceline_bench.goal.axes import value_text
from paceline_bench.results.records import CellInfo
from paceline_bench.suite.engine_settings import EngineSettings
from paceline_bench.suite.fields import MAX_CELLS, T, as_list
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Suite, Test
from paceline_bench.suite.workload import LengthDistribution


@dataclass
class Cell:
    info: CellInfo
    launch: Launch
    test: Test
    """The test, with a single value for each of its axes."""
    tokenizer: str
    seed: int
    """Fixes the lengths and arrival times of a timed test."""


def _within_limit(items: Iterable[T]) -> list[T]:
    if len(found := list(itertools.islice(items, MAX_CELLS + 1))) > MAX_CELLS:
        raise BadInput(f"the suite has more than {MAX_CELLS:,} cells: shorten its lists, or split it")
    return found


def _combinations(axes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    combined = _within_limit(itertools.product(*map(as_list, axes.values())))
    return (dict(zip(axes, values, strict=True)) for values in combined)


def _label(values: dict[str, Any]) -> str:
    return ",".join(f"{key}={value_text(value)}" for key, value in values.items())


def _variant_name(engine: str, swept: dict[str, Any]) -> str:
    return f"{engine}[{_label(swept)}]" if swept else engine


def _launches(suite: Suite, test: Test, model: str) -> Iterator[tuple[Launch, dict[str, Any]]]:
    """Yield each launch that the test runs on, with the values of its engine's sweep."""
    for name in (name for name in suite.engines if test.engines is None or name in test.engines):
        engine = suite.engines[name]
        own = test.engines[name] if isinstance(test.engines, dict) else EngineSettings()
        # In an engine with parts, a process with its own command may be a proxy, which takes no model flags.
        common = suite.args.model_dump(exclude_none=True)
        parts = engine.parts and {
            key: part.model_copy(update={"args": ({} if part.command else common) | part.args})
            for key, part in engine.parts.items()
        }
        for swept in _combinations(engine.sweep):
            args = ({} if parts and engine.command else common) | engine.args | own.args | swept
            # A server that is already running takes no flags, but what it reports is checked against them.
            settings = {"args": args} | ({} if engine.url else {"env": engine.env | own.env, "parts": parts})
            merged = engine.model_copy(
                update=settings
                | {"model": own.model or engine.model, "skip": own.skip or engine.skip, "sweep": {}}
            )
            yield Launch(_variant_name(name, swept), merged, model), swept


def _plain(value: Any) -> Any:
    """Return a swept value as a row stores it."""
    if isinstance(value, LengthDistribution):
        shape = "lognormal({:g},{:g}):".format(*value.lognormal) if value.lognormal else ""
        return f"{shape}{value.min}-{value.max}"
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _cells(suite: Suite, test: Test) -> Iterator[Cell]:
    models = test.model or suite.model or []
    for model in as_list(models):
        if not (launches := _within_limit(_launches(suite, test, model))):
            return
        may_stop_early = any(find_kind(launch.engine.kind).force_length is None for launch, _ in launches)
        for point in _combinations(test.axes()):
            single = test.at(point, may_stop_early)
            load = single.load()
            tokenizer = (load.tokenizer if load else None) or suite.tokenizer or model
            seed = load.seed if load and load.seed is not None else suite.seed
            values = {key: _plain(value) for key, value in point.items()}
            naming = {key: values[key] for key in test.naming_axes() if values[key] not in (None, "inf")}
            named = ({"model": model} if isinstance(models, list) else {}) | naming
            case = f"{test.name}/{_label(named)}" if named else test.name
            for launch, engine_values in launches:
                info = CellInfo(
                    id=f"{launch.name}/{case}",
                    case=case,
                    engine=launch.name,
                    test_name=test.name,
                    type=test.type,
                    model=model,
                    endpoint=test.row_endpoint(),
                    swept=values | engine_values,
                    headline=single.headline_metrics(),
                    slo=test.slo_limits(),
                    price_per_hour=launch.engine.price_per_hour or suite.price_per_hour,
                )
                yield Cell(info, launch_for_test(launch, single), single, tokenizer, seed)


def _check_baseline(suite: Suite) -> None:
    """Refuse a baseline that names a variant which its engine's sweep does not make."""
    family = (suite.baseline or "").partition("[")[0]
    if suite.baseline and suite.baseline not in suite.engines and family in suite.engines:
        variants = [_variant_name(family, swept) for swept in _combinations(suite.engines[family].sweep)]
        if suite.baseline not in variants:
            raise BadInput(f"baseline {suite.baseline!r} is no variant of {family}, such as {variants[0]!r}")


def _check_sweeps_differ(suite: Suite) -> None:
    """A row has one value for each swept key, so a goal could not tell an engine's from a test's."""
    for test in suite.tests:
        swept = {key for key, values in test.axes().items() if len(as_list(values)) > 1}
        for name in test.engines or suite.engines:
            if name in suite.engines and (shared := sorted(swept & suite.engines[name].sweep.keys())):
                raise BadInput(
                    f"engine {name!r} and test {test.name!r} both sweep {shared[0]}, so the goal could not "
                    "tell them apart: write one test for each of its values"
                )


def expand(suite: Suite) -> list[Cell]:
    _check_baseline(suite)
    if suite.goal:
        _check_sweeps_differ(suite)
    cells = _within_limit(cell for test in suite.tests for cell in _cells(suite, test))
    if twice := repeated(cell.info.id for cell in cells):
        raise BadInput(f"{twice[0]} would run twice: a list holds a value twice. Use `repeats`")
    return cells


def tests_by_name(cells: Iterable[Cell]) -> dict[str, Test]:
    """Return one cell's test for each name. The cells of a test differ in no data file."""
    return {cell.test.name: cell.test for cell in cells}


def by_launch(cells: list[Cell], engine_order: list[str]) -> list[list[Cell]]:
    """Group the cells that share a server, in the order of their engines."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        settings = json.dumps(cell.launch.engine.model_dump(mode="json"), sort_keys=True)
        groups.setdefault(repr((cell.launch.name, cell.launch.model, settings)), []).append(cell)
    place = {name: index for index, name in enumerate(engine_order)}
    return sorted(groups.values(), key=lambda group: place.get(group[0].launch.name.split("[")[0], 0))
