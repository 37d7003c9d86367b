"""Tiny hybrid models that transformers saved: random ones, and one that is trained to remember."""

import random

import torch
import transformers
from tiny_engines import prompts, worst_error
from tiny_models import greedy, run

from paceline.worker import model_runner

LINEAR, FULL = "linear_attention", "full_attention"
COMMON = dict(
    vocab_size=512,
    hidden_size=64,
    num_hidden_layers=4,
    layer_types=[LINEAR, LINEAR, FULL, LINEAR],
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
)
TEXT = COMMON | dict(
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
)
ROPE = dict(rope_type="default", rope_theta=1e3, partial_rotary_factor=0.5)
MROPE = dict(rope_parameters=ROPE | dict(mrope_section=[3, 3, 2], mrope_interleaved=True))
DENSE = dict(intermediate_size=96)
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=64)
LFM2 = COMMON | dict(layer_types=["conv", "conv", FULL, "conv"], tie_word_embeddings=False)
GRANITE = (
    COMMON
    | DENSE
    | dict(
        shared_intermediate_size=64,
        mamba_n_heads=4,
        mamba_d_state=16,
        mamba_chunk_size=16,
        embedding_multiplier=3.0,
        attention_multiplier=0.1,
        residual_multiplier=0.4,
        logits_scaling=0.5,
    )
)
NEMOTRON = dict(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=96,
    hybrid_override_pattern="M-M*-",
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    mamba_num_heads=4,
    mamba_head_dim=32,
    n_groups=2,
    ssm_state_size=16,
    chunk_size=16,
    max_position_embeddings=256,
)
NEMOTRON3 = NEMOTRON | dict(
    hybrid_override_pattern="MEM*E",
    n_routed_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    moe_shared_expert_intermediate_size=96,
    routed_scaling_factor=2.5,
)
MAMBA = dict(
    vocab_size=512, hidden_size=64, num_hidden_layers=2, time_step_rank=16, tie_word_embeddings=False
)
JAMBA = {name: value for name, value in COMMON.items() if name != "layer_types"} | dict(
    intermediate_size=96, attn_layer_period=4, attn_layer_offset=2, num_experts=4, mamba_dt_rank=16
)
HYBRIDS = {
    "qwen3.5": ("Qwen3_5Text", TEXT | MROPE | DENSE),
    "qwen3.5-moe": ("Qwen3_5MoeText", TEXT | MROPE | MOE),
    "qwen3-next": ("Qwen3Next", TEXT | DENSE | MOE | dict(rope_parameters=ROPE, mlp_only_layers=[1])),
    "lfm2": ("Lfm2", LFM2 | dict(intermediate_size=140, block_multiple_of=32, conv_bias=True)),
    "lfm2-moe": (
        "Lfm2Moe",
        LFM2
        | DENSE
        | dict(num_dense_layers=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    ),
    "granite4": ("GraniteMoeHybrid", GRANITE | dict(num_local_experts=0, position_embedding_type="rope")),
    "granite4-moe": ("GraniteMoeHybrid", GRANITE | dict(num_local_experts=4, mamba_proj_bias=True)),
    "nemotron-h": ("NemotronH", NEMOTRON),
    "nemotron3": ("NemotronH", NEMOTRON3),
    "nemotron3-latent": ("NemotronH", NEMOTRON3 | dict(moe_latent_size=32, mlp_bias=True)),
    "mamba": ("Mamba", MAMBA),
    "falcon-mamba": ("FalconMamba", MAMBA | dict(use_bias=True)),
    # One group, because transformers 5.17 normalises across groups. Nemotron's Mamba-2 has two.
    "mamba2": ("Mamba2", MAMBA | dict(num_heads=4, head_dim=32, n_groups=1, state_size=16, chunk_size=16)),
    "jamba": ("Jamba", JAMBA),
}


def randomize(model):
    """Make every parameter matter, and the state last: some heads forget in 3 tokens, some in 300."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith(("weight", ".D"))
        adds_one = model.config.model_type.startswith("qwen") and "linear_attn" not in name
        torch.nn.init.normal_(parameter, float(is_scale and not adds_one), 0.1)
        if name.endswith("A_log"):
            parameter.data += torch.linspace(-5, -1, parameter.shape[-1])
        if name.endswith(("conv1d.weight", "conv.weight")):
            parameter.data *= 5
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "correction_bias")):
            buffer.normal_(0, 0.1)
    return model.eval()


def write_hybrid(folder, family, **changes):
    name, settings = HYBRIDS[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**settings | changes)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return str(folder)


def two_turns(engine, folder):
    """Return the worst error over some prompts and their follow-ups, and the latter's cached tokens."""
    sent = prompts(1, 7, 33, 50)
    replies = run(engine, greedy(sent, 18, logprobs=0))
    later = [[*prompt, *reply["tokens"], 5, 6, 7] for prompt, reply in zip(sent, replies, strict=True)]
    again = run(engine, greedy(later, 3, logprobs=0))
    assert engine.stats().used_blocks == 0
    return worst_error(folder, sent + later, replies + again), [
        each["started"].cached_tokens for each in again
    ]


def swap_restored_states(monkeypatch):
    """Plant a fault: of an even number of requests that start from snapshots at once, each gets another's."""
    apply = model_runner.apply_state_updates

    def swapped(pool, updates):
        sources, half = [source for source, _ in updates.restores], len(updates.restores) // 2
        restores = zip(
            sources[half:] + sources[:half], (target for _, target in updates.restores), strict=True
        )
        apply(pool, updates._replace(restores=list(restores)))

    monkeypatch.setattr(model_runner, "apply_state_updates", swapped)


# The counting task. A prompt opens with a key and goes on with random digits. After each digit comes the one
# that is the key's step further, modulo 8. Only the recurrent state can carry the key that far.
DIGITS, STEPS = 8, {8: 1, 9: 3, 10: 5, 11: 7}


def counting_prompt(key, length, seed=0):
    return [key, *random.Random(seed).choices(range(DIGITS), k=length - 1)]


def counted(prompt, length):
    return [(prompt[-1] + STEPS[prompt[0]] * (index + 1)) % DIGITS for index in range(length)]


def write_counter(folder):
    """Train a Qwen3.5 on the counting task, with its attention layer cut off."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, hidden_size=32, num_hidden_layers=2, layer_types=[LINEAR, FULL])
    config = transformers.Qwen3_5TextConfig(**HYBRIDS["qwen3.5"][1] | sizes | dict(initializer_range=0.1))
    model = transformers.AutoModelForCausalLM.from_config(config)
    delta_net, attention = model.model.layers[0].linear_attn, model.model.layers[1].self_attn
    attention.o_proj.weight.requires_grad_(False).zero_()
    delta_net.A_log.data.fill_(-8)
    num_steps, steps = 120, torch.tensor(list(STEPS.values()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, num_steps)
    for _ in range(num_steps):
        keys, digits = torch.arange(8)[:, None] % len(STEPS), torch.randint(DIGITS, (8, 63))
        logits = model(torch.cat([DIGITS + keys, digits], 1), use_cache=False).logits[:, 1:]
        torch.nn.functional.cross_entropy(logits.mT, (digits + steps[keys]) % DIGITS).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    return str(folder)
