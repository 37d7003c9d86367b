"""Tiny random models, and transformers' answers for them."""

from copy import deepcopy

import torch
import transformers

from paceline.messages import Request, Sampling

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=1e4,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
LINEAR = dict(rope_type="linear", rope_theta=1e4, factor=4.0)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64)
LONG_ROPE = dict(
    rope_type="longrope",
    rope_theta=1e4,
    partial_rotary_factor=0.75,
    factor=4.0,
    short_factor=[1.0, 1.1, 1.2, 1.5, 2.0, 3.0],
    long_factor=[1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
)
GEMMA = dict(head_dim=32, sliding_window=24, query_pre_attn_scalar=20)
GRANITE = dict(
    embedding_multiplier=3.0, attention_multiplier=0.1, residual_multiplier=0.4, logits_scaling=2.0
)
NO_SPECIAL_IDS = dict(pad_token_id=None, bos_token_id=None, eos_token_id=None)
DEEPSEEK = NO_SPECIAL_IDS | dict(
    num_key_value_heads=6,
    kv_lora_rank=40,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=24,
    first_k_dense_replace=1,
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    routed_scaling_factor=1.5,
    rope_parameters=YARN | dict(mscale=0.9, mscale_all_dim=0.707),
)
GROUPS = dict(q_lora_rank=48, n_group=4, topk_group=2)
GEMMA4 = dict(
    head_dim=16,
    global_head_dim=32,
    sliding_window=24,
    layer_types=["sliding_attention", "sliding_attention", "full_attention"],
    hidden_size_per_layer_input=0,
    final_logit_softcapping=3.0,
)
GEMMA4_DENSE = GEMMA4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1)
GEMMA4_MOE = GEMMA4_DENSE | dict(
    enable_moe_block=True,
    num_experts=6,
    top_k_experts=3,
    moe_intermediate_size=32,
)
GEMMA4_SMALL = GEMMA4 | dict(
    num_hidden_layers=5,
    layer_types=[
        "sliding_attention",
        "sliding_attention",
        "full_attention",
        "sliding_attention",
        "full_attention",
    ],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=16,
    vocab_size_per_layer_input=512,
)
MINISTRAL3 = dict(
    head_dim=16,
    rope_parameters=YARN | dict(original_max_position_embeddings=32, factor=8.0, llama_4_scaling_beta=0.3),
)
LLAMA4 = dict(
    head_dim=16,
    num_local_experts=4,
    intermediate_size=48,
    intermediate_size_mlp=64,
    moe_layers=[0, 2],
    no_rope_layers=[1, 1, 0],
    attention_chunk_size=40,
    floor_scale=20,
    attn_scale=0.3,
    rope_parameters=LLAMA3_ROPE,
)
GLM4_MOE = dict(
    head_dim=32,
    attention_bias=True,
    use_qk_norm=True,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    routed_scaling_factor=1.5,
)
MINIMAX_M2 = NO_SPECIAL_IDS | dict(
    head_dim=32,
    rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5),
    num_local_experts=6,
    num_experts_per_tok=3,
    intermediate_size=32,
)
FAMILIES = {
    "llama": ("Llama", dict(rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True)),
    "qwen2": ("Qwen2", dict(tie_word_embeddings=True)),
    "qwen2-window": ("Qwen2", dict(use_sliding_window=True, sliding_window=24, max_window_layers=1)),
    "qwen3": ("Qwen3", dict(head_dim=32)),
    "qwen3-yarn": ("Qwen3", dict(head_dim=32, rope_parameters=YARN)),
    "mistral": ("Mistral", dict(sliding_window=24, head_dim=16, rope_parameters=LINEAR)),
    "gemma2": ("Gemma2", GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gemma3": ("Gemma3Text", GEMMA | dict(sliding_window_pattern=3, rope_scaling=LINEAR)),
    "phi3": ("Phi3", NO_SPECIAL_IDS | dict(sliding_window=40)),
    "phi4-mini": (
        "Phi3",
        NO_SPECIAL_IDS | dict(original_max_position_embeddings=256, rope_parameters=LONG_ROPE),
    ),
    "granite": ("Granite", GRANITE),
    "gpt2": ("GPT2", NO_SPECIAL_IDS | dict(scale_attn_by_inverse_layer_idx=True)),
    "mixtral": ("Mixtral", dict(num_local_experts=4)),
    "qwen3-moe": (
        "Qwen3Moe",
        dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=48, mlp_only_layers=[1]),
    ),
    "granite-moe": ("GraniteMoe", GRANITE | dict(num_local_experts=5, intermediate_size=48)),
    "gpt-oss": ("GptOss", dict(num_local_experts=6, head_dim=16, sliding_window=24, rope_parameters=YARN)),
    "deepseek-v2-lite": ("DeepseekV2", DEEPSEEK | dict(q_lora_rank=None)),
    "deepseek-v2": ("DeepseekV2", DEEPSEEK | GROUPS | dict(topk_method="group_limited_greedy")),
    "deepseek-v3": ("DeepseekV3", DEEPSEEK | GROUPS),
    "gemma4": ("Gemma4Text", GEMMA4_DENSE),
    "gemma4-moe": ("Gemma4Text", GEMMA4_MOE),
    "gemma4-small": ("Gemma4Text", GEMMA4_SMALL),
    "ministral3": ("Ministral3", MINISTRAL3),
    "llama4": ("Llama4Text", LLAMA4),
    "glm4-moe": ("Glm4Moe", GLM4_MOE),
    "minimax-m2": ("MiniMaxM2", MINIMAX_M2),
}


def write_tiny_model(folder, family, **changes):
    """A sharded float32 checkpoint with no tokenizer. Norms and biases are random, so that they matter.

    `family` is a key of FAMILIES, or the start of the name of any config class in transformers.
    """
    name, own = FAMILIES.get(family, (family, {}))
    sizes = dict(vocab_size=512, hidden_size=96, intermediate_size=160, num_hidden_layers=3)
    heads = dict(num_attention_heads=6, num_key_value_heads=2, max_position_embeddings=256)
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**deepcopy(sizes | heads | own | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model).save_pretrained(folder, max_shard_size="500KB")
    return str(folder)


def randomize(model):
    """Draw every stored tensor at random: around 1 if it is a factor, and otherwise around 0."""
    for key, parameter in model.named_parameters():
        is_factor = parameter.ndim == 1 and key.endswith(("weight", "scale"))
        torch.nn.init.normal_(parameter, float(is_factor), 0.1)
    for key, buffer in model.named_buffers():
        if key.endswith(("correction_bias", "std_bias", "std_scale", "layer_scalar")):
            buffer.normal_(float(not key.endswith("bias")), 0.1)
    return model


@torch.inference_mode()
def reference_logprobs(model, tokens):
    """transformers' log-probabilities, [tokens, vocabulary]. Row i predicts token i + 1."""
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def greedy(prompts, max_tokens, **sampling):
    return [Request(index, prompt, max_tokens, Sampling(**sampling)) for index, prompt in enumerate(prompts)]


def run(loop, requests):
    """Run the requests to their end. Each reply has `tokens`, `logprobs`, `started` and `finish`."""
    replies = {request.id: dict(tokens=[], logprobs=[]) for request in requests}
    for request in requests:
        loop.add(request)
    while loop.busy:
        output = loop.step()
        for index, (owner, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            replies[owner]["tokens"].append(token)
            if index in output.logprobs:
                replies[owner]["logprobs"].append(output.logprobs[index])
        for owner, started in output.started.items():
            replies[owner]["started"] = started
        for owner, reason in output.finished.items():
            replies[owner]["finish"] = reason
    return list(replies.values())
