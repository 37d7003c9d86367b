"""`paceline` with a planted fault: each prompt's second cache block is lost under its third."""

from paceline.cli import main
from paceline.core.scheduler import Scheduler

schedule = Scheduler.schedule


def without_the_second_block(scheduler):
    step = schedule(scheduler)
    for entry in step.new_blocks if step else ():
        if entry.start == 0 and len(entry.blocks) > 2:
            entry.blocks[1] = entry.blocks[2]
    return step


if __name__ == "__main__":
    Scheduler.schedule = without_the_second_block
    main()
