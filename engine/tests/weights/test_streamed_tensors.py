"""Tensors that are read in ranges: their shards, and tensorizer's files."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from tiny_checkpoints import QUANTIZED, config_of, logprob_error, write_tensorizer_file
from tiny_engines import TOLERANCE
from tiny_mtp import read_tensors

from paceline.config import ConfigError, EngineConfig
from paceline.models.registry import find_family
from paceline.weights import streamed
from paceline.weights.checkpoint import Checkpoint
from paceline.weights.loader import open_checkpoint, stored_tensors
from paceline.weights.model_config import read_model_config
from paceline.weights.safetensors_file import stream_safetensors
from paceline.weights.shards import Shard, ShardedDim, shard_tensor
from paceline.weights.source import Source
from paceline.weights.transfer import _gloo_group

FUSED = ShardedDim(12, (range(2, 4), range(8, 10)))


class CountingFile(streamed.LocalFile):
    num_read = 0

    def read_ranges(self, ranges):
        self.num_read += sum(len(buffer) for _, buffer in ranges)
        super().read_ranges(ranges)


@pytest.mark.parametrize(
    ("shape", "share"),
    [
        ((), 1),
        ((ShardedDim(6, (range(3, 6),)), 12, 10), 1 / 2),
        ((6, FUSED, 10), 1 / 3),
        ((ShardedDim(6, (range(1, 3),)), FUSED, ShardedDim(10, (range(5, 10),))), 1 / 9),
        ((6, 12, ShardedDim(10, (range(5),))), 1),  # its runs are too short
    ],
)
def test_a_shard_is_read_without_the_rest(shape, share, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "MIN_RUN_BYTES", 40)
    whole = torch.randn(6, 12, 10).bfloat16()
    save_file({"scalar": torch.tensor(3.0), "stack": whole}, tmp_path / "file")
    file = CountingFile(tmp_path / "file")
    tensors = stream_safetensors(file)
    assert tensors["scalar"]() == 3
    file.num_read = 0
    assert torch.equal(tensors["stack"].read_shard(shape), shard_tensor(whole, shape))
    assert file.num_read == round(share * whole.nbytes)


@pytest.mark.gpu
def test_tensorizer_keeps_bfloat16_and_a_tied_head(tiny_model, tmp_path):
    write_tensorizer_file(tiny_model("qwen2"), tmp_path, torch.bfloat16)
    tensors = stored_tensors(EngineConfig(model=str(tmp_path), load_format="tensorizer"))
    for name, tensor in read_tensors(tiny_model("qwen2")).items():
        assert torch.equal(tensors[name](), tensor.bfloat16())
    assert logprob_error(tmp_path, tiny_model("qwen2"), load_format="tensorizer") < 0.1


def test_a_module_s_computed_buffers_are_left_out(tiny_model, tmp_path):
    write_tensorizer_file(tiny_model("gemma2"), tmp_path)
    assert logprob_error(tmp_path, tiny_model("gemma2"), load_format="tensorizer") < TOLERANCE


@pytest.mark.gpu
def test_a_file_in_vllms_layout_is_split_again(tiny_model, tmp_path):
    tensors = read_tensors(tiny_model())
    for fused, parts in (
        ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
        ("gate_up_proj", ("gate_proj", "up_proj")),
    ):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = torch.cat(pieces)
    tensors["lm_head.weight"] = torch.cat([tensors["lm_head.weight"], torch.zeros(64, 96)])
    tensors |= {
        ".vllm_tensorized_marker": torch.empty(1, device="meta"),
        "model.attn._k_scale": torch.ones(()),
    }
    serializer = pytest.importorskip("tensorizer").TensorSerializer(tmp_path / "fused.tensors")
    serializer.write_state_dict(tensors)
    serializer.close()
    extra = {"tensorizer_uri": str(tmp_path / "fused.tensors")}
    assert logprob_error(tiny_model(), load_format="tensorizer", model_loader_extra_config=extra) < TOLERANCE


def test_a_bad_tensorizer_file_or_setting_is_named(tiny_model, tmp_path):
    write_tensorizer_file(tiny_model(), tmp_path)
    path, config = tmp_path / "model.tensors", EngineConfig(model=str(tmp_path), load_format="tensorizer")
    for content, cause in (
        (path.read_bytes()[:-9999], "it is truncated"),
        (b"weights", "Not a tensorizer file"),
    ):
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=f"model.tensors: {cause}"):
            stored_tensors(config)
    path.unlink()
    with pytest.raises(ConfigError, match=r"model\.tensors: No such file"):
        stored_tensors(config)
    for extra, message in (
        ({"encryption_keyfile": "k"}, "not encryption_keyfile"),
        ({"concurrency": 0}, "cannot be 0"),
    ):
        with pytest.raises(ConfigError, match=message):
            EngineConfig(model="m", model_loader_extra_config=extra)


def loaded_by_two_ranks(folder, tensors_of_ranks, expert_parallel):
    """Build the model on two threads that gloo joins, and return the bytes of each rank's weights."""
    config, store = config_of(folder), dist.HashStore()
    model_config = read_model_config(config)
    family, format = find_family(model_config, config), open_checkpoint(config).format

    @torch.inference_mode()
    def load(rank, tensors):
        group = dist.ProcessGroup(store, rank, 2)
        gloo = _gloo_group(store, rank, 2, "127.0.0.1", timedelta(seconds=30))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        checkpoint = Checkpoint(config.model, tensors, format)
        checkpoint.shard = Shard(rank, 2, group, expert_parallel)
        source = Source(checkpoint, config, torch.device("cpu"), torch.float32, shard=checkpoint.shard)
        _model = family(model_config, source, 64)  # which keeps the weights alive
        checkpoint.close()
        return sorted(bytes(each.view(torch.uint8).numpy()) for each in checkpoint.plan.replaceable_tensors())

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(load, range(2), tensors_of_ranks))


QUICK = ("awq-experts", "modelopt-fp8-stacked", "mxfp4", "nf4-double")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [
        ("fp8-block-experts", True),
        *(
            pytest.param(
                path.parent.name, False, marks=[] if path.parent.name in QUICK else pytest.mark.nightly
            )
            for path in sorted(QUANTIZED.glob("*/model.safetensors"))
        ),
    ],
)
def test_two_ranks_read_a_quantised_checkpoint_once_between_them(name, expert_parallel, monkeypatch):
    monkeypatch.setattr(streamed, "EXCHANGE_BYTES", 1000)
    folder = QUANTIZED / name
    files = [CountingFile(folder / "model.safetensors") for _ in range(2)]
    tensors = list(map(stream_safetensors, files))
    for file in files:
        file.num_read = 0
    mapped = [stored_tensors(config_of(folder))] * 2
    found, expected = (loaded_by_two_ranks(folder, each, expert_parallel) for each in (tensors, mapped))
    assert found == expected
    total = sum(each.nbytes for each in tensors[0].values())
    is_replicated = re.compile(r"norm|gate\.|router|bias|sinks|latent").search
    replicated = sum(each.nbytes for name, each in tensors[0].items() if is_replicated(name))
    assert max(file.num_read for file in files) < 0.51 * total + replicated / 2
