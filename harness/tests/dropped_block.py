"""`paceline` with a planted fault: each prompt's second cache block is lost under its third."""

from paceline.cli import main
from paceline.core.kv_cache.manager import BlockTables

take_grants = BlockTables.take_grants


def without_the_second_block(tables):
    grants = take_grants(tables)
    for grant in grants:
        if grant.first == 0 and len(grant.blocks) > 2:
            grant.blocks[1] = grant.blocks[2]
    return grants


if __name__ == "__main__":
    BlockTables.take_grants = without_the_second_block
    main()
