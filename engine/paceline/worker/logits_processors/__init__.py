"""Changes to a row's logits before it samples.

They attach in the sampler, which shows `Editor.admit` each request as it takes a row, and samples
through `Editor.sample` in the steps that `Editor.touches`. Only rows that asked for an edit are changed.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from paceline.layers.batch import download, upload
from paceline.step import Admission, SchedulerOutput
from paceline.worker.logits_processors.drafts import by_depth, fetch_inputs
from paceline.worker.logits_processors.masks import Masks
from paceline.worker.logits_processors.penalties import Penalties
from paceline.worker.logits_processors.row import EditedRow, Entries
from paceline.worker.slots import DeviceRows
from paceline_kernels.sampling.drafts import REJECTED


class Editor:
    def __init__(self, rows: DeviceRows) -> None:
        self._rows: dict[int, EditedRow] = {}
        self._edited = np.zeros(len(rows.state), bool)
        self._device_rows, self._penalties = rows, Penalties(rows)
        self._masks = Masks()
        self._catch_up: Callable[[], None] | None = None

    def admit(self, admission: Admission) -> None:
        self._rows.pop(admission.row, None)
        self._edited[admission.row] = admission.request.logits_processors is not None
        if logits_processors := admission.request.logits_processors:
            self._rows[admission.row] = EditedRow(admission, logits_processors)
            self._penalties.admit(admission, logits_processors)

    def touches(self, plan: SchedulerOutput) -> bool:
        return bool(self._rows) and bool(len(self._places(plan)))

    def fetch_drafts(self, plan: SchedulerOutput) -> None:
        if plan.depths is not None and self.touches(plan):
            self._inputs = fetch_inputs(plan, self._device_rows)

    def sample(self, plan: SchedulerOutput, logits: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """Edit `logits` in place, and return the tokens that `pick` takes from them."""
        places = self._places(plan)
        rows = plan.rows[places]
        entries = [
            (place, self._rows[row]) for place, row in zip(places.tolist(), rows.tolist(), strict=True)
        ]
        _add_biases(logits, entries)
        self._penalties.apply(
            logits,
            places,
            rows,
            plan.ends[places],
            0 * places if plan.depths is None else plan.depths[places],
        )
        if followed := [(place, row) for place, row in entries if row.is_followed]:
            # The device has this step's body to run while the host waits for the last step and makes masks.
            if self._catch_up:
                self._catch_up()
            for level in (
                [followed] if plan.depths is None else by_depth(followed, plan.depths, self._inputs())
            ):
                _run_processors(logits, level)
                self._masks.apply(logits, level)
        tokens = pick(logits)
        if followed:
            self._catch_up = _follow(tokens, followed)
        return tokens

    def _places(self, plan: SchedulerOutput) -> np.ndarray:
        return (self._edited[plan.rows] & (plan.yields > 0)).nonzero()[0]


def _follow(tokens: Tensor, entries: Entries) -> Callable[[], None]:
    """Start copying a step's tokens. The result waits for them and tells each row its own."""
    copy = download(tokens)

    def catch_up() -> None:
        sampled = copy().tolist()
        for place, row in entries:
            if sampled[place] != REJECTED:
                row.append(sampled[place])

    return catch_up


def _add_biases(logits: Tensor, entries: Entries) -> None:
    if biased := [(place, row) for place, row in entries if len(row.bias_ids)]:
        places = np.repeat([place for place, _ in biased], [len(row.bias_ids) for _, row in biased])
        cells = tuple(upload(np.stack([places, np.concatenate([row.bias_ids for _, row in biased])]), logits))
        values = upload(np.concatenate([row.bias_values for _, row in biased]), logits)
        logits[cells] = (logits[cells] + values).to(logits.dtype)


def _run_processors(logits: Tensor, entries: Entries) -> None:
    for place, row in entries:
        for processor in row.logits_processors.processors:
            logits[place] = processor(row.request.prompt, row.output, logits[place])
