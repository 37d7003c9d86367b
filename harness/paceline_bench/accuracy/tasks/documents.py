"""The documents of the built-in tasks."""

import random
from pathlib import Path
from typing import Any

from datasets import Dataset

THINGS = (
    "apple river stone cloud tiger chair piano bread lamp horse window garden candle bridge forest mirror"
)
FACTS = 8


def recall(paceline_seed: int = 1234, **_: Any) -> dict[str, Dataset]:
    """Make questions that give eight things a four-digit code each, and then ask for one of the codes."""
    rng = random.Random(paceline_seed)

    def question() -> dict[str, Any]:
        things = rng.sample(THINGS.split(), FACTS)
        codes = [str(code) for code in rng.sample(range(1000, 10000), FACTS)]
        facts = " ".join(
            f"The code of the {thing} is {code}." for thing, code in zip(things, codes, strict=True)
        )
        asked = rng.randrange(FACTS)
        choices = sorted(codes[(asked + step) % FACTS] for step in range(4))
        return {
            "question": f"{facts}\nRemember: the code of the {things[asked]} is",
            "answer": codes[asked],
            "choices": choices,
            "label": choices.index(codes[asked]),
        }

    return {split: Dataset.from_list([question() for _ in range(1000)]) for split in ("test", "train")}


def passage(**_: Any) -> dict[str, Dataset]:
    """Split the built-in passage into documents of three paragraphs, for perplexity."""
    paragraphs = Path(__file__).with_name("passage.txt").read_text(encoding="utf-8").split("\n\n")
    texts = ["\n\n".join(paragraphs[start : start + 3]) for start in range(0, len(paragraphs), 3)]
    return {"test": Dataset.from_dict({"text": texts})}
