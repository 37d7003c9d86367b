"""Measures sleep mode on a GPU that nothing else uses, with dummy weights in Llama 8B's shape.

It prints one JSON line for each level, and exits with 1 unless the sleeping engine holds under 10% of its
memory, wakes in under 3 s and answers as before. Level 2 wakes without weights, so there the answers are
compared after an update. Further arguments are settings of `LLM`, such as `quantization=fp8`.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from paceline import LLM, SamplingParams
from paceline_bench.checkpoints.shapes import SHAPES

PROMPTS = [list(range(100, 100 + length)) for length in (5, 300)]


def used_bytes() -> int:
    """Return all that is in use on the GPU, the CUDA context included."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def answers(llm: LLM) -> list[Any]:
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
    replies = [result.outputs[0] for result in llm.generate(PROMPTS, params, use_tqdm=False)]
    return [(reply.token_ids, reply.cumulative_logprob) for reply in replies]


def seeded_parameters(config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the same random weights every time, as a trainer's `named_parameters` would."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_dict(config))
    generator = torch.Generator("cuda").manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.empty(parameter.shape, dtype=torch.bfloat16, device="cuda")
        yield name, values.normal_(float(parameter.ndim == 1), 0.02, generator=generator)


def measure(llm: LLM, level: int, config: dict[str, Any]) -> dict[str, Any]:
    before, awake = answers(llm), used_bytes()
    times = [time.perf_counter()]
    llm.sleep(level)
    asleep = used_bytes()
    times.append(time.perf_counter())
    llm.wake_up()
    times.append(time.perf_counter())
    if level == 2:
        llm.update_weights(seeded_parameters(config))
    times.append(time.perf_counter())
    return {
        "gpu": torch.cuda.get_device_name(),
        "level": level,
        "awake_gib": round(awake / 2**30, 2),
        "asleep_gib": round(asleep / 2**30, 2),
        "asleep_share": round(asleep / awake, 4),
        "sleep_s": round(times[1] - times[0], 3),
        "wake_s": round(times[2] - times[1], 3),
        "update_s": round(times[3] - times[2], 3),
        "same_answers": answers(llm) == before,
    }


def main() -> None:
    config, settings = SHAPES["llama-8b"], dict(word.split("=") for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, enable_sleep_mode=True, **settings)
    llm.update_weights(seeded_parameters(config))
    passed = True
    for level in (1, 1, 2):  # only the first sleep has to pin host memory
        print(json.dumps(row := measure(llm, level, config)), flush=True)
        passed &= row["asleep_share"] < 0.1 and row["wake_s"] < 3 and row["same_answers"]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
