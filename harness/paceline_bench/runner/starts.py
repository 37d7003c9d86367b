"""Orders a suite's passes into starts of its servers."""

from paceline_bench.results.records import passes_of
from paceline_bench.runner.cells import Cell
from paceline_bench.runner.measure import Pass
from paceline_bench.suite.schema import Suite


def server_starts(suite: Suite, groups: list[list[Cell]]) -> list[list[Pass]]:
    """Return, for each start of a server in order, the passes that it serves.

    `groups` holds the cells that can share a server.
    """
    passes_by_group = [
        [(cell, repeat) for cell in group for repeat in range(passes_of(cell.info.type, suite.repeats))]
        for group in groups
    ]
    if suite.order == "grouped":
        return passes_by_group
    rounds = [[list[Pass]() for _ in groups] for _ in range(suite.repeats)]
    for group, passes in enumerate(passes_by_group):
        for cell, repeat in passes:
            rounds[repeat][group].append((cell, repeat))
    # Every other round runs backwards, so that a machine whose speed drifts favours no engine.
    for backwards_round in rounds[1::2]:
        backwards_round.reverse()
    return [passes for starts in rounds for passes in starts]
