"""The table of family against feature in docs/models.md says what the code declares, and what it does."""

import json
import re
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file
from tiny_engines import TOLERANCE, prompts, start
from tiny_hybrids import HYBRIDS, write_hybrid
from tiny_media_models import CONFIGS, Family
from tiny_models import greedy, reference_logprobs, run, write_tiny_model

from paceline.config import ConfigError
from paceline.frontend.multimodal.registry import IMAGE_PROCESSORS
from paceline.models.interfaces import supports_lora, supports_parallelism
from paceline.models.registry import FAMILIES
from paceline.weights.peft import SETTINGS, TENSORS, name_within_decoder

# For each row, a tiny model with all of the family's particulars.
TINY_MODELS = {
    "Llama, Mistral": "llama",
    "Llama 4": "llama4",
    "Mistral 3, Ministral 3, Devstral": "Mistral3",
    "Mixtral": "mixtral",
    "Qwen2, Qwen2.5, Qwen2.5-VL": "Qwen2_5_VL",
    "Qwen3, Qwen3-VL": "Qwen3VLMoe",
    "Qwen3.5, Qwen3.6": "qwen3.5-moe",
    "Qwen3-Next": "qwen3-next",
    "Gemma 2": "gemma2",
    "Gemma 3": "Gemma3",
    "Gemma 4, dense and MoE": "Gemma4",
    "Gemma 4 with shared KV (E2B, E4B)": "Gemma4-small",
    "Gemma 4 unified (12B)": "Gemma4Unified",
    "gpt-oss": "gpt-oss",
    "DeepSeek V2 and V3": "deepseek-v3",
    "GLM-4 MoE (4.5 to 4.7)": "glm4-moe",
    "MiniMax-M2": "minimax-m2",
    "Phi-3 and 4": "phi4-mini",
    "Granite 3": "granite-moe",
    "Granite 4": "granite4-moe",
    "LFM2": "lfm2-moe",
    "Nemotron-H, Nemotron 3": "nemotron3-latent",
    "Jamba": "jamba",
    "Mamba, FalconMamba": "falcon-mamba",
    "Mamba-2 (Codestral Mamba)": "mamba2",
    "GPT-2": "gpt2",
    "SmolVLM": "SmolVLM",
}
WORKERS = dict(distributed_backend="gloo", enforce_eager=True)
# Each column's settings, and how far they may move a log-probability on average.
FEATURES = {
    "LoRA": (dict(enable_lora=True), TOLERANCE),
    "TP": (WORKERS | dict(tensor_parallel_size=2), TOLERANCE),
    "PP": (WORKERS | dict(pipeline_parallel_size=2), TOLERANCE),
    "FP8 cache": (dict(kv_cache_dtype="fp8"), 0.25),
    "Quantise": (dict(quantization="int8"), 0.1),
    "Draft": (dict(speculative_config=dict(method="ngram", num_speculative_tokens=3)), TOLERANCE),
    "Invariant": (dict(batch_invariant=True), TOLERANCE),
}


def read_table():
    text = (Path(__file__).parents[3] / "docs/models.md").read_text()
    lines = text[text.index("| Family | Architectures | Images |") :].partition("\n\n")[0].splitlines()
    columns, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}


TABLE = read_table()


def architectures(row):
    return re.findall("`(.+?)`", row["Architectures"])


def takes_images(architecture):
    has_tower = getattr(FAMILIES[architecture], "vision_modules", ())
    return bool(has_tower) and getattr(transformers, architecture).config_class.model_type in IMAGE_PROCESSORS


def test_every_decoder_has_a_row():
    listed = {name for row in TABLE.values() for name in architectures(row)}
    assert listed == FAMILIES.keys() - {
        f"{name}ForConditionalGeneration" for name in ("Bart", "T5", "Whisper")
    }
    assert TABLE.keys() == TINY_MODELS.keys()


@pytest.mark.slow
def test_rows_say_what_their_families_declare():
    for name, row in TABLE.items():
        families = [FAMILIES[architecture] for architecture in architectures(row)]
        assert (row["Images"] == "yes") == any(map(takes_images, architectures(row))), name
        assert {row["LoRA"] == "yes"} == set(map(supports_lora, families)), name
        assert {row["TP"] == "yes"} == set(map(supports_parallelism, families)), name


class Checkpoint:
    """A tiny model, a request for it (with an image if it takes any), and transformers' answer."""

    def __init__(self, name, folder):
        self.folder, self.media_family = str(folder), Family(name, folder) if name in CONFIGS else None
        if self.media_family:
            self.model, request = self.media_family.model, self.media_family.request(0, (20, 30), [0])
        else:
            (write_hybrid if name in HYBRIDS else write_tiny_model)(folder, name)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, attn_implementation="eager"
            )
            (request,) = greedy([prompts(25)[0] * 2], 24, logprobs=0)
        self.request = request

    def mean_error(self, model, reply):
        tokens, media = self.request.prompt + reply["tokens"], self.request.media
        expected = (
            self.media_family.logprobs(model, tokens, media) if media else reference_logprobs(model, tokens)
        )
        chosen = expected[len(self.request.prompt) - 1 : -1][range(len(reply["tokens"])), reply["tokens"]]
        return (chosen - torch.tensor([entry.logprob for entry in reply["logprobs"]])).abs().mean()

    def write_adapter(self, folder, adaptable):
        """Adapt each matrix that the engine offers to, and return transformers' model with that merged in."""
        model, tensors, noise = deepcopy(self.model), {}, torch.Generator().manual_seed(0)
        for name, module in model.named_modules():
            if shape := adaptable.get(name_within_decoder(name)):
                down, up = (
                    torch.randn(size, generator=noise) / 10 for size in ((4, shape[1]), (shape[0], 4))
                )
                module.weight.data += up @ down if isinstance(module, torch.nn.Linear) else (up @ down).T
                tensors |= {
                    f"base_model.model.{name}.lora_A.weight": down,
                    f"base_model.model.{name}.lora_B.weight": up,
                }
        save_file(tensors, folder / TENSORS)
        (folder / SETTINGS).write_text(
            json.dumps(dict(peft_type="LORA", r=4, lora_alpha=4, target_modules="all-linear"))
        )
        return model


@pytest.fixture(scope="module", params=TINY_MODELS)
def row(request, tmp_path_factory):
    return TABLE[request.param], Checkpoint(TINY_MODELS[request.param], tmp_path_factory.mktemp("tiny"))


@pytest.mark.nightly
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_works_or_is_refused_as_the_table_says(row, feature, tmp_path):
    (cells, checkpoint), (settings, tolerance) = row, FEATURES[feature]
    model, request = checkpoint.model, checkpoint.request
    if feature == "LoRA":
        adaptable = start(checkpoint.folder, **settings).info.adaptable
        model = checkpoint.write_adapter(tmp_path, adaptable)
        settings = settings | dict(lora_modules=[f"adapter={tmp_path}"])
    with nullcontext() if cells[feature] == "yes" else pytest.raises(ConfigError):
        loop = start(checkpoint.folder, **settings)
    if cells[feature] == "yes":
        if feature == "LoRA":
            request = replace(request, adapter=loop.info.adapters["adapter"][0])
        (reply,) = run(loop, [request])
        assert checkpoint.mean_error(model, reply) < tolerance
