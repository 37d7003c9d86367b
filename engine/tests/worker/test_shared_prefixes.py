import numpy as np

from paceline.step import Limits, NewBlocks, SchedulerOutput
from paceline.worker.shared_prefixes import PrefixFinder

LIMITS = Limits(max_num_seqs=16, max_num_batched_tokens=512, max_model_len=1 << 16, block_size=512)
SYSTEM, FIRST, SECOND = [1, 2], list(range(10, 30)), list(range(40, 60))


def groups(finder, tables, new, prefills=()):
    """Run a step of all the slots in `tables`, of which `new` were just admitted."""
    slots = np.array(list(tables))
    step = SchedulerOutput(
        slots,
        query_lens=np.array([9 if slot in prefills else 1 for slot in tables]),
        seq_lens=np.array([len(table) * 512 - 3 for table in tables.values()]),
        samples=slots >= 0,
        epochs=slots * 0,
        new_requests=list(new),
        new_blocks=[NewBlocks(0, slot, 0, tables[slot]) for slot in new],
    )
    return [(group.length // 512, slots[group.sequences].tolist()) for group in finder.update(step)]


def test_long_prefixes_of_few_beat_a_short_one_of_all():
    tables = {slot: [*SYSTEM, *(FIRST if slot < 3 else SECOND), 100 + slot] for slot in range(5)}
    tables[5] = [*SYSTEM, 99]
    assert groups(PrefixFinder(LIMITS, 0), tables, new=tables) == [(22, [0, 1, 2]), (22, [3, 4])]


def test_a_long_prefix_of_all_beats_a_longer_one_of_two():
    tables = {slot: [*FIRST, *(SYSTEM if slot < 2 else []), 100 + slot] for slot in range(4)}
    assert groups(PrefixFinder(LIMITS, 0), tables, new=tables) == [(20, [0, 1, 2, 3])]


def test_groups_follow_the_requests():
    finder, tables = PrefixFinder(LIMITS, 0), {slot: [*FIRST, 100 + slot] for slot in range(4)}
    assert groups(finder, tables, new=tables, prefills=[0]) == [(20, [1, 2, 3])]
    assert groups(finder, tables, new=[]) == [(20, [0, 1, 2, 3])]
    tables[3] = [77]  # the slot's next request must not inherit its blocks
    assert groups(finder, tables, new=[3]) == [(20, [0, 1, 2])]
    del tables[2]  # one reading of 10,240 keys is too little to save
    assert groups(finder, tables, new=[]) == []
