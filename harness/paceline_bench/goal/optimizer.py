"""Chooses the next trial of a search, by Bayesian optimisation with constraints.

Gaussian processes model the logarithm of the goal's metric, and each constraint. The next trial is the
untried setting with the greatest expected improvement, times its chance of meeting the constraints
(Gardner et al., 2014). The settings are a finite list, so all of them are scored and none is tried twice.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from paceline_bench.goal.axes import axes_of, value_text
from paceline_bench.results.records import CellInfo

FIRST_TRIALS = 4
"""These spread out over the sweep, before there is anything to model."""
CATEGORY_WEIGHT = 0.5
"""A numeric axis spans 1. Two engines then lie 0.7 apart, so a trial of one says something of the other."""
NOISE = 3e-3
"""The variance of a trial, as a share of the variance between settings."""


class Observation(NamedTuple):
    objective: float | None
    """Higher is better. None if the trial gave no figure."""
    slo_excess: float | None
    """Positive if the SLO was missed, and larger the further off it was. None if there is no SLO."""
    usable: bool
    """False if the setting is ruled out by something other than the SLO, as a failed start or accuracy."""

    @property
    def qualifies(self) -> bool:
        return self.usable and (self.slo_excess or 0) <= 0


def encode(cells: list[CellInfo]) -> np.ndarray:
    """Return a point for each setting. Numbers go by their rank on their axis, and all else is one-hot."""
    settings: list[dict[str, Any]] = []
    for cell in cells:
        family, args, load, _ = axes_of(cell)
        limits = {f"load {key}": math.inf if value in (None, "inf") else value for key, value in load.items()}
        settings.append({"the engine": family, "the model": cell.model} | args | limits)
    columns = []
    for key in dict.fromkeys(key for setting in settings for key in setting):
        values = [setting[key] for setting in settings if key in setting]
        if all(type(value) in (int, float) for value in values):
            levels = sorted(set(values))
            places = {level: rank / max(1, len(levels) - 1) for rank, level in enumerate(levels)}
            # An engine that does not sweep this axis lies at its middle.
            columns.append([places[setting[key]] if key in setting else 0.5 for setting in settings])
        else:
            names = [value_text(setting[key]) if key in setting else None for setting in settings]
            for level in dict.fromkeys(map(value_text, values)):
                columns.append([CATEGORY_WEIGHT * (name == level) for name in names])
    return np.array(columns, float).T


def next_trial(points: np.ndarray, families: list[str], tried: dict[int, Observation]) -> int:
    """Return the index of the setting to try next. At least one must be untried."""
    untried_families = set(families) - {families[index] for index in tried}
    has_figures = any(each.objective is not None for each in tried.values())
    if untried_families or len(tried) < FIRST_TRIALS or not has_figures:
        merit = _novelty(points, list(tried))
        if untried_families:
            merit[[family not in untried_families for family in families]] = -np.inf
    else:
        merit = _constrained_improvement(points, tried)
    merit[list(tried)] = -np.inf
    return int(merit.argmax())


def _novelty(points: np.ndarray, tried: list[int]) -> np.ndarray:
    """Favour the middle of the sweep at first, and then whatever is farthest from every trial."""
    if not tried:
        return -np.linalg.norm(points - points.mean(0), axis=1)
    return np.min([np.linalg.norm(points - points[index], axis=1) for index in tried], axis=0)


def _constrained_improvement(points: np.ndarray, tried: dict[int, Observation]) -> np.ndarray:
    merit = np.ones(len(points))
    slo = {index: each.slo_excess for index, each in tried.items() if each.slo_excess is not None}
    usable = {index: -1.0 if each.usable else 1.0 for index, each in tried.items()}
    for constraint in (slo, usable):
        if len(set(constraint.values())) > 1:
            mean, deviation = _predict(points, constraint)
            merit *= norm.cdf(-mean / deviation)
    objectives = {index: each.objective for index, each in tried.items() if each.objective is not None}
    if qualified := [value for index, value in objectives.items() if tried[index].qualifies]:
        mean, deviation = _predict(points, objectives)
        z = (mean - max(qualified)) / deviation
        merit *= deviation * (z * norm.cdf(z) + norm.pdf(z))
    return merit


def _predict(points: np.ndarray, known: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    # The length scale is fixed, since a dozen trials are too few to fit it.
    model = GaussianProcessRegressor(Matern(1.0, nu=2.5), alpha=NOISE, normalize_y=True, optimizer=None)
    mean, deviation = model.fit(points[list(known)], list(known.values())).predict(points, return_std=True)
    return mean, np.maximum(deviation, 1e-9)
