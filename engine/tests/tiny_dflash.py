"""A tiny DFlash head under the published names, and its maths in plain PyTorch."""

import torch
from plain_layers import Weights, block_config, block_shapes
from tiny_eagle import HIDDEN, VOCAB
from tiny_mtp import write_checkpoint

NUM_BLOCKS, MASK = 2, 15


def random_dflash(hidden=HIDDEN, num_taps=2):
    shapes = {"fc": (hidden, num_taps * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for index in range(NUM_BLOCKS):
        shapes |= block_shapes(f"layers.{index}", hidden, hidden, qk_norm=True)
    return Weights.random(shapes)


def save_dflash(folder, weights, target_layer_ids=(0, 2), speculators=False, **options):
    """`target_layer_ids` are the blocks whose outputs the head reads."""
    layer = block_config(len(weights["norm.weight"])) | dict(model_type="qwen3", vocab_size=VOCAB)
    layer |= dict(num_hidden_layers=NUM_BLOCKS, layer_types=["full_attention"] * NUM_BLOCKS)
    if speculators:
        config = dict(speculators_model_type="dflash", transformer_layer_config=layer, mask_token_id=MASK)
        config["aux_hidden_state_layer_ids"] = [index + 1 for index in target_layer_ids]
    else:
        own = dict(mask_token_id=MASK, target_layer_ids=target_layer_ids)
        config = layer | dict(architectures=["DFlashDraftModel"], dflash_config=own)
    return write_checkpoint(folder, config | dict(block_size=4) | options, weights)


def write_dflash(folder, **options):
    return save_dflash(folder, random_dflash(), **options)


def dflash_logits(weights, target, aux, newest, num_drafts, windows=(None,) * NUM_BLOCKS):
    """Return the logits of the drafts after the tokens `newest`. `aux` is of all the tokens before those."""
    ids = torch.cat([newest[:, None], newest.new_full((len(newest), num_drafts), MASK)], 1)
    x, context = target.model.embed_tokens(ids), weights.norm(weights.linear(aux, "fc"), "hidden_norm")
    positions = torch.arange(aux.shape[1] + 1 + num_drafts)
    behind = positions[aux.shape[1] :, None] - positions
    for index, window in enumerate(windows):
        normed = weights.norm(x, f"layers.{index}.input_layernorm")
        visible = (behind >= 0) & (behind < window) if window else None
        x = weights.finish_block(f"layers.{index}", x, normed, torch.cat([context, normed], 1), visible)
    x = weights.norm(x[:, 1:], "norm")
    if "lm_head.weight" in weights:
        return weights.over_target_vocabulary(weights.linear(x, "lm_head"))
    return target.lm_head(x)
