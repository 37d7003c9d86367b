"""Tiny random models that take images or audio, requests for them, and transformers' answers."""

import random
from copy import deepcopy
from hashlib import sha256

import torch
import torch.nn.functional as F
import transformers
from tiny_models import GEMMA, GEMMA4_DENSE, GEMMA4_MOE, GEMMA4_SMALL, LLAMA4, MINISTRAL3, randomize
from torch.nn.utils.rnn import pad_sequence

from paceline.messages import Media, Request, Sampling

IMAGE, ROW_END, FRAMES = 511, 510, 40
TEXT = dict(
    vocab_size=512,
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    max_position_embeddings=128,
    bos_token_id=None,
    eos_token_id=None,
)
SIGLIP = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
SMOLVLM = dict(
    text_config=TEXT | dict(model_type="llama"),
    vision_config=SIGLIP | dict(image_size=32, patch_size=4),
    image_token_id=IMAGE,
    pad_token_id=None,
)
QWEN_TOWER = dict(depth=2, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=96)
QWEN3_VL = dict(
    text_config=TEXT
    | dict(head_dim=32, rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[7, 5, 4])),
    vision_config=QWEN_TOWER
    | dict(patch_size=4, num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
    image_token_id=IMAGE,
)
QWEN3_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
GEMMA4_TOWER = SIGLIP | dict(
    num_key_value_heads=2, head_dim=16, patch_size=4, pooling_kernel_size=2, position_embedding_size=32
)
CONFIGS = {
    "Idefics3": SMOLVLM,
    "SmolVLM": SMOLVLM,
    "Qwen2_5_VL": dict(
        text_config=TEXT
        | dict(rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[2, 3, 3])),
        vision_config=QWEN_TOWER | dict(patch_size=4, window_size=16, fullatt_block_indexes=[1]),
        image_token_id=IMAGE,
    ),
    "Qwen3VL": QWEN3_VL,
    "Qwen3VLMoe": QWEN3_VL | dict(text_config=QWEN3_VL["text_config"] | QWEN3_EXPERTS),
    "Mistral3": dict(
        text_config=TEXT | MINISTRAL3 | dict(model_type="ministral3", max_position_embeddings=256),
        vision_config=SIGLIP | dict(model_type="pixtral", image_size=48, patch_size=4, head_dim=16),
        image_token_index=IMAGE,
        tie_word_embeddings=False,
    ),
    "Gemma3": dict(
        text_config=TEXT | GEMMA | dict(sliding_window_pattern=2),
        vision_config=SIGLIP | dict(image_size=32, patch_size=4, vision_use_head=False),
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
    ),
    "Gemma4": dict(
        text_config=TEXT
        | GEMMA4_MOE
        | dict(num_hidden_layers=3, use_bidirectional_attention="vision")
        | dict(layer_types=["full_attention", "sliding_attention", "full_attention"]),
        vision_config=GEMMA4_TOWER | dict(standardize=True),
        image_token_id=IMAGE,
    ),
    "Gemma4-small": dict(
        text_config=TEXT | GEMMA4_SMALL,
        vision_config=GEMMA4_TOWER | dict(use_clipped_linears=True),
        audio_config=dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=16),
        image_token_id=IMAGE,
    ),
    # Only its last layer is global, since transformers' `forward` and `generate` mask those differently.
    "Gemma4Unified": dict(
        text_config=TEXT | GEMMA4_DENSE | dict(num_hidden_layers=3),
        vision_config=dict(
            patch_size=4, pooling_kernel_size=2, mm_embed_dim=96, output_proj_dims=96, mm_posemb_size=64
        ),
        audio_config=dict(audio_embed_dim=16),
        image_token_id=IMAGE,
    ),
    "Whisper": dict(vocab_size=512, d_model=64, num_mel_bins=8, max_source_positions=FRAMES)
    | {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in dict(layers=2, attention_heads=2, ffn_dim=96).items()
    }
    | dict(
        max_target_positions=128, pad_token_id=0, bos_token_id=0, eos_token_id=0, decoder_start_token_id=0
    ),
}
TEXT_ONLY = {
    "Llama4": dict(
        text_config=TEXT | LLAMA4 | dict(num_hidden_layers=3),
        vision_config=SIGLIP | dict(projector_input_dim=8, projector_output_dim=8, vision_output_dim=8),
    )
}


class Family:
    """A checkpoint, requests for it, and transformers' answers to them."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.indivisible, settings = name.startswith("Gemma"), deepcopy((CONFIGS | TEXT_ONLY)[name])
        name = name.partition("-")[0]
        config = getattr(transformers, f"{name}Config")(**settings)
        self.model = (
            getattr(transformers, f"{name}ForConditionalGeneration")(config).eval().requires_grad_(False)
        )
        randomize(self.model).get_output_embeddings().weight[IMAGE] = 0  # so that no reply has a placeholder
        self.model.save_pretrained(folder)
        self.name, self.folder = name, str(folder)

    def item(self, start, seed):
        shape, length, grid = (3, 32, 32), 16, ()
        if self.name == "Whisper":
            shape, length = (8, 2 * FRAMES), FRAMES
        elif self.name.startswith("Qwen"):
            grid = [(1, 6, 12), (1, 10, 4)][seed % 2]
            shape, length = (grid[1] * grid[2], 96), grid[1] * grid[2] // 4
        elif self.name.startswith("Gemma4"):
            grid = [(1, 6, 10), (1, 10, 4)][seed % 2]
            shape, length = (grid[1] * grid[2], 48), grid[1] * grid[2] // 4
        elif self.name == "Mistral3":
            rows, columns = [(3, 4), (5, 2)][seed % 2]
            shape, length = (3, 8 * rows, 8 * columns), rows * (columns + 1)
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).numpy().tobytes()
        return Media(sha256(values).digest(), start, length, shape, values, grid, self.indivisible)

    def placeholders(self, item):
        if self.name != "Mistral3":
            return [IMAGE] * item.length
        return ([IMAGE] * (item.shape[2] // 8) + [ROW_END]) * (item.shape[1] // 8)

    def request(self, id, runs, seeds, logprobs=0):
        """Runs of text with an image between each two, or all of that text after the audio."""
        prompt, media = [], []
        for index, length in enumerate(runs):
            if index and self.name != "Whisper":
                media.append(self.item(len(prompt), seeds[index - 1]))
                prompt += self.placeholders(media[-1])
            prompt += random.Random(length).choices(range(1, 500), k=length)
        media = [self.item(0, seeds[0])] if self.name == "Whisper" else media
        return Request(id, prompt, 24, Sampling(logprobs=logprobs), media=tuple(media))

    def worst_error(self, requests, replies):
        errors = []
        for request, reply in zip(requests, replies, strict=True):
            logprobs = self.logprobs(self.model, request.prompt + reply["tokens"], request.media)
            expected = logprobs[len(request.prompt) - 1 : -1]
            actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
            errors += [
                expected[range(len(actual)), reply["tokens"]] - actual,
                expected.max(1).values - actual,
            ]
        return torch.cat(errors).abs().max()

    def logprobs(self, model, tokens, media):
        return self._logits(model, torch.tensor([tokens]), media)[0].log_softmax(-1)

    def _logits(self, model, ids, media):
        values = [
            torch.frombuffer(bytearray(item.values), dtype=torch.float32).view(item.shape) for item in media
        ]
        if self.name == "Whisper":
            return model(input_features=values[0][None], decoder_input_ids=ids, use_cache=False).logits
        model.base_model.rope_deltas = None  # Qwen remembers the last call's
        inputs = self._image_inputs(ids, media, values) if media else {}
        return model(input_ids=ids, **inputs, use_cache=False).logits

    def _image_inputs(self, ids, media, values):
        types = (ids == IMAGE).int()
        if self.name.startswith("Qwen"):
            grids = torch.tensor([item.grid for item in media])
            return dict(pixel_values=torch.cat(values), image_grid_thw=grids, mm_token_type_ids=types)
        if self.name == "Mistral3":
            padded = [F.pad(each, (0, 48 - each.shape[2], 0, 48 - each.shape[1])) for each in values]
            sizes = torch.tensor([item.shape[1:] for item in media])
            return dict(pixel_values=torch.stack(padded), image_sizes=sizes)
        if self.name == "Gemma3":
            return dict(pixel_values=torch.stack(values), token_type_ids=types)
        if self.name == "Gemma4":
            positions = [torch.cartesian_prod(*map(torch.arange, item.grid[1:])).flip(1) for item in media]
            return dict(
                pixel_values=pad_sequence(values, batch_first=True),
                image_position_ids=pad_sequence(positions, batch_first=True, padding_value=-1),
                mm_token_type_ids=types,
            )
        if self.name == "Gemma4Unified":  # its processor merges each square of Gemma 4's patches into one
            squares, positions = [], []
            for item, patches in zip(media, values, strict=True):
                rows, columns = item.grid[1] // 2, item.grid[2] // 2
                image = patches.view(2 * rows, 2 * columns, 4, 4, 3).transpose(1, 2)
                squares.append(image.reshape(rows, 8, columns, 24).transpose(1, 2).reshape(item.length, -1))
                positions.append(torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1))
            return dict(
                pixel_values=pad_sequence(squares, batch_first=True),
                image_position_ids=pad_sequence(positions, batch_first=True, padding_value=-1),
                mm_token_type_ids=types,
            )
        return dict(pixel_values=torch.stack(values)[None])
