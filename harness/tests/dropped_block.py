"""`paceline` with a planted fault: each prompt's second cache block is lost under its third."""

from paceline.cli import main
from paceline.core.kv_cache.coordinator import KVCacheCoordinator

take_new_blocks = KVCacheCoordinator.take_new_blocks


def without_the_second_block(kv_cache):
    new_blocks = take_new_blocks(kv_cache)
    for entry in new_blocks:
        if entry.start == 0 and len(entry.blocks) > 2:
            entry.blocks[1] = entry.blocks[2]
    return new_blocks


if __name__ == "__main__":
    KVCacheCoordinator.take_new_blocks = without_the_second_block
    main()
