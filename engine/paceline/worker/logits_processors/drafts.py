"""Rules that look at a row's output must see the drafts before each position too."""

from collections.abc import Callable, Iterator

import numpy as np

from paceline.layers.batch import download, upload
from paceline.step import SchedulerOutput
from paceline.worker.logits_processors.row import Entries
from paceline.worker.slots import DeviceRows
from paceline_kernels.slots import LENGTH


def fetch_inputs(plan: SchedulerOutput, rows: DeviceRows) -> Callable[[], np.ndarray]:
    """Start copying each entry's last token. The copy is done before the body starts."""
    assert plan.depths is not None
    owners, depths = upload(np.stack([plan.rows, plan.depths]), rows.state)
    return download(rows.tokens[owners, rows.state[owners, LENGTH] + depths - 1])


def by_depth(entries: Entries, depths: np.ndarray, inputs: np.ndarray) -> Iterator[Entries]:
    """One depth at a time, with each row advanced over its drafts so far.

    What follows a draft that the grammar forbids is left out, since it will be rejected.
    """
    level = firsts = [(place, row) for place, row in entries if not depths[place]]
    while level:
        yield level
        deeper = ((place + 1, row) for place, row in level if depths[place + 1 : place + 2].any())
        level = [(place, row) for place, row in deeper if row.try_draft(int(inputs[place]))]
    for _, row in firsts:
        row.forget_drafts()
