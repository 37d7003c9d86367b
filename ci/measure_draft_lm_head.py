"""Measures what a cut LM head loses as a drafter's, on real text. Synthetic acceptance cannot see that.

    python ci/measure_draft_lm_head.py MODEL NAME=FILE ... > results/draft-lm-head.json

A model's own last hidden states stand in for a perfect draft head's. Of the tokens of each text that the
whole LM head predicts, `kept` is the share that the cut head predicts too. `agreement` is the share of all
positions at which the two choose alike. For comparison, `first_quarter` keeps only the lowest quarter of the
token ids, which in a BPE vocabulary are the most frequent.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.worker.speculation.lm_head import QUANTIZERS
from paceline_kernels.quant.layout import dequantize


@torch.inference_mode()
def measure(name: str, files: dict[str, str], num_tokens: int) -> dict[str, object]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    whole = model.get_output_embeddings().weight
    heads = {bits: dequantize(quantizer(whole.bfloat16())) for bits, quantizer in QUANTIZERS.items()}
    heads["first_quarter"] = whole[: len(whole) // 4]
    texts = {}
    for label, path in files.items():
        ids = tokenizer(Path(path).read_text(), return_tensors="pt").input_ids[:, :num_tokens]
        hidden, real = model.base_model(ids).last_hidden_state[0, :-1], ids[0, 1:]
        best = (hidden @ whole.T).argmax(1)
        alike = {cut: (hidden @ head.T).argmax(1) == best for cut, head in heads.items()}
        texts[label] = {
            "file": Path(path).name,
            "tokens": len(real),
            "predicted": int((best == real).sum()),
            "kept": {cut: round(float(each[best == real].float().mean()), 4) for cut, each in alike.items()},
            "agreement": {cut: round(float(each.float().mean()), 4) for cut, each in alike.items()},
        }
    return {"model": name, "texts": texts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", metavar="NAME=FILE")
    parser.add_argument(
        "--tokens", type=int, default=1024, help="how many to read from the start of each file"
    )
    arguments = parser.parse_args()
    named = dict(each.split("=", 1) for each in arguments.files)
    print(json.dumps(measure(arguments.model, named, arguments.tokens), indent=1))
