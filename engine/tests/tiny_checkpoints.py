"""Tiny checkpoints, plain and quantised, and how far the engine's log-probabilities on them are off."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_engines import prompts, worst_error
from tiny_models import greedy, run
from transformers import AutoModelForCausalLM

from paceline.config import EngineConfig
from paceline.engine import start_engine

QUANTIZED = Path(__file__).parent / "quantized"  # written by ci/write_formats.py


def case(*values, on_gpu, id=None):
    """A test's parameters, marked for `make test-gpu` if `on_gpu`. Each model there costs kernel compiles."""
    return pytest.param(*values, id=id, marks=[pytest.mark.gpu] if on_gpu else [])


def start_small(folder, **settings):
    small = dict(num_gpu_blocks_override=64, block_size=16, max_num_seqs=8, max_num_batched_tokens=128)
    return start_engine(EngineConfig(model=str(folder), **small | settings))


def logprob_error(folder, reference=None, **settings):
    """The largest difference from transformers, which loads `reference` if that is given."""
    sent = prompts(40)
    replies = run(start_small(folder, dtype="float32", **settings), greedy(sent, 4, logprobs=0))
    return worst_error(reference or folder, sent, replies)


def rewritten(original, folder, change):
    """Copy a checkpoint into one file in `folder`, passing its tensors through `change`."""
    tensors = {}
    for shard in Path(original).glob("*.safetensors"):
        tensors |= load_file(shard)
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(original, "config.json"), folder)
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def copy_of_quantized(name, parent):
    return Path(shutil.copytree(QUANTIZED / name, parent / name))


def config_of(folder, **settings):
    model = next(folder.glob("*.gguf"), folder)
    return EngineConfig(
        model=str(model), num_gpu_blocks_override=32, max_num_seqs=2, max_model_len=64, **settings
    )


def prompt_logprobs(config, prompt):
    (reply,) = run(start_engine(config), greedy([prompt], 2, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in reply["started"].prompt_logprobs])


def quantized_errors(folder, **settings):
    """Each prompt token's difference from transformers on the weights as their library dequantises them."""
    expected = load_file(folder / "expected.safetensors")
    found = prompt_logprobs(config_of(folder, **settings), expected["prompt"].tolist())
    return (found - expected["logprobs"]).abs()


def write_tensorizer_file(original, folder, dtype=torch.float32):
    """Serialise transformers' model of a checkpoint with the library itself, beside its config."""
    serializer = pytest.importorskip("tensorizer").TensorSerializer(folder / "model.tensors")
    serializer.write_module(AutoModelForCausalLM.from_pretrained(original, dtype=dtype))
    serializer.close()
    shutil.copy(Path(original, "config.json"), folder)
