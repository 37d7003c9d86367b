"""`paceline tune`: measure tiles for this GPU and one model's layers, into the user's cache.

The model is loaded as a worker would load it, so the shapes and formats are those that will be served. It is
then freed, and the kernels are timed on random weights of the same kind.
"""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.paged import Attention
from paceline.layers.linear.gemm import GemmLinear, RepackedLinear
from paceline.layers.mlp import MLP
from paceline.layers.moe import FusedMoE
from paceline.models.interfaces import Model
from paceline.models.registry import find_family
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import context_lengths, read_model_config
from paceline.weights.placement import Placement
from paceline.weights.shards import Shard
from paceline.weights.source import Source
from paceline.worker.base import check_tile_sources
from paceline.worker.defaults import choose_device, choose_dtype, choose_max_model_len, choose_offload_bytes
from paceline.worker.distributed.sizes import check_layout
from paceline_kernels.attention.tiles import exact_attention_section
from paceline_kernels.gpu import Gpu, current_gpu
from paceline_kernels.tile_cache import Sections, cache_path
from paceline_kernels.tile_table import store_in_cache
from paceline_kernels.tune.attention import attention_job
from paceline_kernels.tune.gemm import gemm_job
from paceline_kernels.tune.moe import moe_job
from paceline_kernels.tune.problems import GemmShape, ModelShape, MoEShape
from paceline_kernels.tune.run import run_jobs
from paceline_kernels.tune.search import TuningJob
from paceline_kernels.tune.weights import PLAIN, WeightFormat


@dataclass(frozen=True)
class LayerShapes:
    """The distinct layers that one GPU runs."""

    dtype: torch.dtype
    gemms: list[GemmShape]  # all but the LM head
    head: GemmShape | None
    moes: list[MoEShape]
    attentions: list[ModelShape]  # only their heads count


def tune_model(config: EngineConfig) -> None:
    if config.device == "cpu" or not torch.cuda.is_available():
        cause = "--device is cpu" if config.device == "cpu" else "PyTorch finds no GPU"
        raise ConfigError(f"tune measures GPU kernels, but {cause}. A CPU needs no tuning")
    check_tile_sources()
    device, gpu = choose_device(config), current_gpu()
    try:
        shapes = read_layer_shapes(config, device)
        gc.collect()
        torch.cuda.empty_cache()
        _store(gpu, {})  # to learn before the long part whether the cache can be written
        run_jobs(tuning_jobs(shapes, config.batch_invariant, device), gpu, partial(_store, gpu))
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{gpu.name} ran out of memory. Tuning needs the GPU to itself, and the --tensor-parallel-size "
            "that the model is served with"
        ) from None
    print(f"\nThe tiles are in {cache_path(gpu)}. Servers that start from now on use them.")


def _store(gpu: Gpu, tiles: Sections) -> None:
    try:
        store_in_cache(gpu, tiles)
    except OSError as error:
        raise ConfigError(
            f"cannot write {cache_path(gpu)}: {error.strerror}. XDG_CACHE_HOME moves the cache"
        ) from None


def tuning_jobs(shapes: LayerShapes, invariant: bool, device: torch.device) -> list[TuningJob]:
    jobs = []
    for each in shapes.attentions:
        section = exact_attention_section(each.num_heads, each.num_kv_heads, each.head_size)
        jobs.append(attention_job(each, section, device))
    # Batch invariance fixes the tiles of experts and of quantised GEMMs.
    if not invariant:
        jobs += [moe_job(moe, device, shapes.dtype) for moe in shapes.moes]
    layer = {f"GEMM {index}": gemm for index, gemm in enumerate(shapes.gemms, 1)}
    head = {"head": shapes.head} if shapes.head else {}
    for gemms, attention in ((layer, next(iter(shapes.attentions), None)), (head, None)):
        if tunable := {
            name: gemm for name, gemm in gemms.items() if gemm.weight_format == PLAIN or not invariant
        }:
            jobs.append(gemm_job(tunable, attention, device, shapes.dtype, invariant))
    return jobs


@torch.inference_mode()
def read_layer_shapes(config: EngineConfig, device: torch.device) -> LayerShapes:
    """Load the first tensor-parallel rank's part of the language model, and describe its layers."""
    config = replace(config, language_model_only=True)
    model_config = read_model_config(config)
    if config.has_workers:
        check_layout(config, model_config)
    dtype = choose_dtype(config, model_config, device)
    if dtype == torch.float32:
        raise ConfigError("float32 kernels have no tiles to tune; use --dtype bfloat16 or float16")
    family, text_config = find_family(model_config, config), model_config.get_text_config()
    max_model_len = choose_max_model_len(config, *context_lengths(text_config))
    placement = Placement(offload_bytes=choose_offload_bytes(config, device))
    tp_size, pp_size = config.tensor_parallel_size, config.pipeline_parallel_size
    shard = Shard(
        tp_size=tp_size,
        tp_group=object() if tp_size > 1 else None,  # loading runs no collective
        expert_parallel=config.enable_expert_parallel,
        pp_rank=pp_size - 1,  # the stage with the LM head
        pp_size=pp_size,
    )
    checkpoint = open_checkpoint(config)
    source = Source(checkpoint, config, device, dtype, shard=shard, placement=placement)
    model = family(model_config, source, max_model_len)
    checkpoint.wait()  # no copy may outlive the model

    gemms = _gemm_shapes(model, text_config.hidden_size)
    heads = [gemm for gemm in gemms if gemm.n == -(-text_config.vocab_size // tp_size) and gemm.norm]
    return LayerShapes(
        dtype,
        gemms=[gemm for gemm in gemms if gemm not in heads[-1:]],
        head=heads[-1] if heads else None,
        moes=list(dict.fromkeys(_moe_shape(layer, tp_size) for layer in _find(model, FusedMoE))),
        attentions=_attention_shapes(model),
    )


def _gemm_shapes(model: Model, hidden_size: int) -> list[GemmShape]:
    """Layers that share a shape and a format share their tiles, so the first stands for all."""
    kinds = (GemmLinear, RepackedLinear)
    activations = {
        id(layer): mlp.activation for mlp in _find(model, MLP) for layer in _find(mlp.gate_up_proj, kinds)
    }
    shapes: dict[tuple[int, int, WeightFormat], GemmShape] = {}
    for layer in _find(model, kinds):
        if isinstance(layer.weight, Tensor) and layer.weight.dtype == torch.float32:  # some routers
            continue
        (n, k), weight_format = layer.weight.shape, WeightFormat.of(layer.weight)
        activation = activations.get(id(layer))
        # What a layer fuses is decided where it is called. These are the usual choices.
        residual = n == hidden_size and not activation
        norm = k == hidden_size and not residual
        shapes.setdefault((n, k, weight_format), GemmShape(n, k, activation, residual, norm, weight_format))
    return list(shapes.values())


def _moe_shape(layer: FusedMoE, tp_size: int) -> MoEShape:
    (num_held, hidden_size, intermediate_size), local = layer.experts.down.shape, layer.routing.local_experts
    return MoEShape(
        hidden_size,
        intermediate_size,
        num_experts=num_held * (tp_size if local else 1),
        top_k=layer.routing.top_k,
        weight_format=WeightFormat.of(layer.experts.up),
        activation=layer.activation,
        has_bias=layer.experts.up_bias is not None,
        num_local_experts=num_held if local else None,
    )


def _attention_shapes(model: Model) -> list[ModelShape]:
    """MLA and cross-attention are left out: their tiles are not in the table."""
    heads = dict.fromkeys(
        (layer.heads, layer.spec.kv_heads, layer.spec.head_size)
        for layer in model.attentions
        if type(layer) is Attention
    )
    return [ModelShape.of_heads(*each) for each in heads]


def _find(root: object, kind: Any) -> Iterator[Any]:
    """Yield the instances of `kind` that `root` holds, at any depth and in order."""
    seen: set[int] = set()

    def visit(value: object) -> Iterator[Any]:
        if id(value) in seen or isinstance(value, Tensor | Source | type | ModuleType):
            return
        seen.add(id(value))
        if isinstance(value, kind):
            yield value
        else:
            for part in _parts(value):
                yield from visit(part)

    return visit(root)


def _parts(value: object) -> Iterable[object]:
    """Return an object's items or attributes. A layer may also be a function that holds other layers."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, FunctionType):
        return gc.get_referents(*value.__closure__ or ())
    if isinstance(value, partial | MethodType):
        return gc.get_referents(value)
    return getattr(value, "__dict__", {}).values()
