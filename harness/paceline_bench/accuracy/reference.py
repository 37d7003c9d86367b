"""The fidelity test's reference: scores token ids with transformers, in a child process."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

BATCH_TOKENS = 2048


class TokenSequence(NamedTuple):
    """Tokens to score after a context, in one dtype."""

    context: tuple[int, ...]
    tokens: tuple[int, ...]
    dtype: str = "float32"

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tokens)


class ReferenceLogprobs(NamedTuple):
    """For each token: its log-probability, and the id and log-probability of the top token there."""

    logprobs: list[float]
    top_ids: list[int]
    top_logprobs: list[float]


class ScoringError(RuntimeError):
    """The reference's process failed."""


def score_sequences(
    model: str, sequences: Iterable[TokenSequence], may_widen: bool
) -> dict[TokenSequence, ReferenceLogprobs]:
    """Score the sequences in a child process, so that the model's memory is freed when it is done.

    With `may_widen`, float32 reuses a 16-bit load, in half the memory. That load has rounded the model's few
    float32 constants, such as Gemma's embedding scale, which matters only when judging a float32 server.
    """
    with tempfile.TemporaryDirectory() as scratch:
        job_file = Path(scratch, "job.pickle")
        job_file.write_bytes(pickle.dumps((model, set(sequences), may_widen)))
        command = [sys.executable, "-c", f"import {__name__} as m; m._serve_job()", str(job_file)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise ScoringError(last_line or f"its process ended with status {done.returncode}")
        return pickle.loads(job_file.read_bytes())


def _serve_job() -> None:
    """In the child: read the job from its file, and write the scores back to it."""
    job_file = Path(sys.argv[1])
    job_file.write_bytes(pickle.dumps(score_in_this_process(*pickle.loads(job_file.read_bytes()))))


def score_in_this_process(
    name: str, sequences: set[TokenSequence], may_widen: bool = False
) -> dict[TokenSequence, ReferenceLogprobs]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    torch.set_float32_matmul_precision("highest")
    device = {0: "cpu", 1: "cuda"}.get(torch.cuda.device_count(), "auto")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    quant_method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    # Left packed, these would run in fewer bits, on kernels that transformers downloads.
    packed: Any = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}.get(quant_method or "")
    unpacking = {"quantization_config": packed(dequantize=True)} if packed else {}
    # The dtype that holds the weights exactly. It and float32 come last, so that they can share one load.
    exact = {None: str(config.dtype).removeprefix("torch."), "mxfp4": "bfloat16"}.get(quant_method, "float32")
    widened = {exact} & {"bfloat16", "float16"} if may_widen else set()
    needed = {s.dtype for s in sequences} | widened
    dtypes = sorted(needed, key=lambda dtype: (dtype == "float32", dtype == exact))
    scored: dict[TokenSequence, ReferenceLogprobs] = {}
    model: Any = None
    for previous_dtype, dtype in zip([None, *dtypes], dtypes, strict=False):
        if dtype == "float32" and previous_dtype in widened:
            _compute_in_float32(model)
        else:
            del model
            model = AutoModelForCausalLM.from_pretrained(
                name, dtype=getattr(torch, dtype), device_map=device, trust_remote_code=False, **unpacking
            )
            if unpacking and dtype == "float32":  # transformers 5.17 unpacks to bfloat16 whatever is asked.
                model.float()
        for batch in _batches(s for s in sequences if s.dtype == dtype):
            with torch.no_grad():
                scored.update(_score_batch(model, batch))
    return scored


def _compute_in_float32(model: Any) -> None:
    """Widen each layer only while it runs, so that a model which fits in 16 bits can be scored."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    def widen(tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()

    def restore(layer: Any, *_: object) -> None:
        for weight in layer.parameters():
            weight.data = narrow[weight]

    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    narrow = {weight: weight.data for layer in layers for weight in layer.parameters()}
    widen({*model.parameters(), *model.buffers()} - narrow.keys())
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, _: widen(layer.parameters()))
        layer.register_forward_hook(restore)


def _batches(sequences: Iterable[TokenSequence]) -> Iterator[list[TokenSequence]]:
    """Group sequences of like length into batches of at most `BATCH_TOKENS` padded tokens."""
    batch: list[TokenSequence] = []
    for sequence in sorted(sequences, key=lambda s: (s.length, s)):
        if batch and (len(batch) + 1) * sequence.length > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch


def _score_batch(model: Any, batch: list[TokenSequence]) -> Iterator[tuple[TokenSequence, ReferenceLogprobs]]:
    import torch

    width = max(s.length for s in batch)
    first = min(len(s.context) for s in batch) - 1
    # Padding on the right is never attended to, so it needs no mask.
    ids = torch.tensor([s.context + s.tokens + (0,) * (width - s.length) for s in batch], device=model.device)
    logits = model(ids, use_cache=False, logits_to_keep=width - first).logits[:, first - width :]
    for sequence, row in zip(batch, logits, strict=True):
        start = len(sequence.context) - 1 - first
        logprobs = row[start : start + len(sequence.tokens)].float().log_softmax(-1)
        chosen = logprobs.gather(1, torch.tensor(sequence.tokens, device=logprobs.device)[:, None])
        top = logprobs.max(-1)
        yield sequence, ReferenceLogprobs(chosen[:, 0].tolist(), top.indices.tolist(), top.values.tolist())
