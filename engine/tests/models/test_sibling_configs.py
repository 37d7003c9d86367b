"""Further sizes of our families build, with as many parameters as in transformers, and get a KV cache.

The widths are those of published checkpoints. Most have fewer layers here, which repeat the same pattern.
"""

import json

import pytest
import torch
from meta_models import build, our_count, transformers_count

from paceline.worker.kv_cache import KVCache
from paceline.worker.recurrent_state import StateLayout

pytestmark = [pytest.mark.slow, pytest.mark.nightly]

LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def layers(pattern, hidden, mlp, heads, kv_heads):
    sizes = dict(hidden_size=hidden, intermediate_size=mlp)
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=kv_heads)
    if isinstance(pattern, int):
        return sizes | dict(num_hidden_layers=pattern)
    return sizes | dict(num_hidden_layers=len(pattern), layer_types=pattern)


def qwen3_5(hidden, mlp, heads, kv_heads, value_heads, **more):
    text = layers([LINEAR] * 3 + [FULL], hidden, mlp, heads, kv_heads)
    return text | dict(head_dim=256, linear_num_key_heads=16, linear_num_value_heads=value_heads, **more)


def experts(count, top_k, size):
    return dict(n_routed_experts=count, num_experts_per_tok=top_k, moe_intermediate_size=size)


SMALL_GEMMA = dict(sliding_window=512, hidden_size_per_layer_input=256, num_global_key_value_heads=None)
NEMOTRON = dict(hidden_size=4096, num_key_value_heads=2, time_step_limit=[0.0, float("inf")])
GRANITE = dict(mamba_d_head=64, mamba_d_state=128, position_embedding_type="nope", tie_word_embeddings=True)
SIBLINGS = {  # the architecture, the model type, and the config or its text_config
    "gemma-4-E2B": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        layers(([LOCAL] * 4 + [FULL]) * 7, 1536, 6144, 8, 1)
        | SMALL_GEMMA
        | dict(num_kv_shared_layers=20, use_double_wide_mlp=True),
    ),
    "gemma-4-E4B": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        layers(([LOCAL] * 5 + [FULL]) * 7, 2560, 10240, 8, 2) | SMALL_GEMMA | dict(num_kv_shared_layers=18),
    ),
    "gemma-4-12B": (
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified",
        layers([LOCAL] * 5 + [FULL], 3840, 15360, 16, 8)
        | dict(attention_k_eq_v=True, num_global_key_value_heads=1),
    ),
    "Qwen3.5-0.8B": (
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        qwen3_5(1024, 3584, 8, 2, 16, tie_word_embeddings=True),
    ),
    "Qwen3.5-397B": (
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        qwen3_5(4096, 0, 32, 2, 64, num_experts=512, num_experts_per_tok=10)
        | dict(moe_intermediate_size=1024, shared_expert_intermediate_size=1024, mlp_only_layers=[]),
    ),
    "Qwen3-VL-235B": (
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        layers(4, 4096, 12288, 64, 4)
        | dict(head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536),
    ),
    "Ministral-3-3B": (
        "Mistral3ForConditionalGeneration",
        "mistral3",
        layers(4, 3072, 9216, 32, 8) | dict(model_type="ministral3", head_dim=128, tie_word_embeddings=True),
    ),
    "GLM-4.5-Air": (
        "Glm4MoeForCausalLM",
        "glm4_moe",
        layers(4, 4096, 10944, 96, 8) | experts(128, 8, 1408) | dict(head_dim=128, attention_bias=True),
    ),
    "GLM-4.7": (
        "Glm4MoeForCausalLM",
        "glm4_moe",
        layers(5, 5120, 12288, 96, 8)
        | experts(160, 8, 1536)
        | dict(head_dim=128, attention_bias=True, use_qk_norm=True, first_k_dense_replace=3),
    ),
    "granite-4.0-h-small": (
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        layers(["mamba"] * 9 + ["attention"], 4096, 768, 32, 8)
        | GRANITE
        | dict(
            mamba_n_heads=128, num_local_experts=72, num_experts_per_tok=10, shared_intermediate_size=1536
        ),
    ),
    "granite-4.0-micro": (
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        layers(["attention"] * 4, 2560, 8192, 40, 8)
        | dict(num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=8192)
        | dict(position_embedding_type="rope"),
    ),
    "Nemotron-3-Super": (
        "NemotronHForCausalLM",
        "nemotron_h",
        NEMOTRON
        | experts(512, 22, 2688)
        | dict(
            hybrid_override_pattern="MEMEMEM*E",
            moe_latent_size=1024,
            moe_shared_expert_intermediate_size=5376,
        )
        | dict(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"),
    ),
    "LFM2-1.2B": (
        "Lfm2ForCausalLM",
        "lfm2",
        dict(hidden_size=2048, block_ff_dim=12288, num_hidden_layers=16, full_attn_idxs=[2, 5, 8, 10, 12, 14])
        | dict(num_heads=32, tie_embedding=True),
    ),
    # These four config classes default to a published size.
    "Jamba": ("JambaForCausalLM", "jamba", {}),
    "mamba-130m": ("MambaForCausalLM", "mamba", dict(num_hidden_layers=24)),
    "falcon-mamba-7b": (
        "FalconMambaForCausalLM",
        "falcon_mamba",
        dict(hidden_size=4096, num_hidden_layers=64),
    ),
    "Mamba-Codestral-7B": ("Mamba2ForCausalLM", "mamba2", {}),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_a_sibling_builds(name, tmp_path):
    architecture, model_type, fields = SIBLINGS[name]
    if architecture.endswith("ForConditionalGeneration"):
        fields = dict(
            text_config=fields, tie_word_embeddings=fields.get("tie_word_embeddings", "gemma" in name)
        )
        fields |= dict(vision_config={}) if "gemma" in name else {}
    config = fields | dict(architectures=[architecture], model_type=model_type)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert our_count(tmp_path) == transformers_count(tmp_path)

    model, _ = build(tmp_path)
    recurrent_layers = getattr(model, "recurrent_layers", None)
    state = StateLayout(recurrent_layers, max_decode_len=1) if recurrent_layers else None
    cache = KVCache(model.attentions, 64, torch.bfloat16, torch.device("meta"), state=state)
    # The scheduler's work grows with the number of groups, and with the blocks of a state.
    assert len(cache.groups) <= 8 and all(
        group.span <= 400 for group in cache.groups if group.kind == "recurrent"
    )
