"""Image models on the transformers back end, from a chat's pixels to its log-probabilities."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from pictures import noise
from safetensors.torch import load_file, save_file
from tiny_checkpoints import case
from tiny_engines import TOLERANCE
from tiny_media_models import SIGLIP, TEXT
from tiny_models import randomize
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline import LLM, SamplingParams
from paceline.models.transformers_backend import images

pytestmark = pytest.mark.slow

TILE_TOKENS = ["<|START_OF_IMG|>", "<|END_OF_IMG|>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
)
IMAGE = 256
LLAMA = TEXT | dict(model_type="llama", max_position_embeddings=512)
CLIP = SIGLIP | dict(model_type="clip_vision_model", num_hidden_layers=2, image_size=16, patch_size=4)
SQUARE = dict(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
PATCHES = dict(patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1)
PINPOINTS = dict(image_grid_pinpoints=[[16, 32], [32, 16], [32, 32]])
FAMILIES = {  # the config, the image processor and its settings, and the processor's settings
    "Llava": (dict(text_config=LLAMA, vision_config=CLIP), "CLIP", SQUARE, PATCHES),
    # The number of its tokens depends on the image's proportions.
    "LlavaNext": (
        dict(text_config=LLAMA, vision_config=CLIP, **PINPOINTS),
        "LlavaNext",
        SQUARE | PINPOINTS,
        PATCHES,
    ),
    # It writes text between its tiles.
    "AyaVision": (
        dict(
            text_config=LLAMA | dict(model_type="cohere2", logit_scale=0.5),
            vision_config=SIGLIP | dict(image_size=16, patch_size=4, vision_use_head=False),
        )
        | dict(alignment_intermediate_size=32),
        "GotOcr2",
        dict(size={"height": 16, "width": 16}, crop_to_patches=True, max_patches=4),
        dict(patch_size=8, img_size=16, image_token="<picture>", img_patch_token="<image>"),
    ),
    # Its images are bidirectional, so it must not take any.
    "PaliGemma": (
        dict(text_config=TEXT | dict(head_dim=16, use_bidirectional_attention=False), projection_dim=96)
        | dict(vision_config=SIGLIP | dict(image_size=16, patch_size=4, vision_use_head=False)),
        "Siglip",
        dict(size={"height": 16, "width": 16}, image_seq_length=16),
        {},
    ),
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(["<image>", "<picture>", "<s>", "</s>", *TILE_TOKENS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


class Checkpoint:
    def __init__(self, name, folder):
        fields, image_processor, image_settings, settings = FAMILIES[name]
        torch.manual_seed(0)
        config = getattr(transformers, f"{name}Config")(**fields, image_token_index=IMAGE)
        self.model = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
        self.model.save_pretrained(folder)
        image_processor = getattr(transformers, f"{image_processor}ImageProcessorPil")(**image_settings)
        self.token = settings.get("image_token", "<image>")
        getattr(transformers, f"{name}Processor")(
            image_processor,
            byte_tokenizer(),
            chat_template=TEMPLATE.replace("<image>", self.token),
            **settings,
        ).save_pretrained(folder)
        self.folder = str(folder)

    def start(self, **settings):
        sizes = dict(max_num_seqs=4, max_num_batched_tokens=19, block_size=16, num_gpu_blocks_override=128)
        return LLM(self.folder, dtype="float32", **sizes | settings)

    def error(self, llm, *content):
        """Ask about text and pictures, and return the worst error of the prompt's and the reply's tokens."""
        parts = [
            {"type": "text", "text": each}
            if isinstance(each, str)
            else {"type": "image_pil", "image_pil": each}
            for each in content
        ]
        params = SamplingParams(
            temperature=0, max_tokens=4, logprobs=0, ignore_eos=True, logit_bias={IMAGE: -100}
        )
        (reply,) = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
        text = "".join(each if isinstance(each, str) else self.token for each in content)
        pictures = [each for each in content if not isinstance(each, str)] or None
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        inputs = dict(processor(images=pictures, text=f"user:{text};", return_tensors="pt"))
        prompt, tokens = inputs.pop("input_ids")[0].tolist(), list(reply.outputs[0].token_ids)
        # Our prompt has placeholders where an image has text between its tiles.
        allowed = (IMAGE,) if self.token != "<image>" else ()
        assert all(
            ours in (theirs, *allowed) for ours, theirs in zip(reply.prompt_token_ids, prompt, strict=True)
        )
        del inputs["attention_mask"]
        with torch.no_grad():
            logits = self.model(input_ids=torch.tensor([prompt + tokens[:-1]]), **inputs).logits[0, -4:]
        actual = [
            entry[token].logprob for entry, token in zip(reply.outputs[0].logprobs, tokens, strict=True)
        ]
        return (logits.log_softmax(-1)[range(4), tokens] - torch.tensor(actual)).abs().max()


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return Checkpoint("Llava", tmp_path_factory.mktemp("llava"))


@pytest.mark.parametrize(
    "name",
    [
        case("Llava", on_gpu=True),
        *(pytest.param(name, marks=pytest.mark.nightly) for name in ("LlavaNext", "AyaVision")),
    ],
)
def test_a_chat_with_images_matches_transformers(name, tmp_path, caplog):
    checkpoint = Checkpoint(name, tmp_path)
    llm, wide, tall = checkpoint.start(), noise(70, 30), noise(3, 41, 1)
    for content in (
        ["see", wide, "and\n", tall, "differ?"],
        ["see", wide, "again"],
        [noise(1, 1)],
        ["no image"],
    ):
        assert checkpoint.error(llm, *content) < TOLERANCE
    with pytest.raises(ValueError, match="more than 200 times the other"):
        checkpoint.error(llm, noise(1, 201))
    assert "text only" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_an_update_reaches_the_tower_under_the_module_s_names(load_format, tmp_path):
    checkpoint = Checkpoint("Llava", tmp_path)
    llm = checkpoint.start(load_format=load_format)
    llm.update_weights(randomize(checkpoint.model).state_dict())
    assert checkpoint.error(llm, noise(20, 20), "what?") < TOLERANCE


def test_a_planted_fault_is_noticed(llava, monkeypatch):
    encode = images.ImageEmbedder.encode
    monkeypatch.setattr(images.ImageEmbedder, "encode", lambda *arguments: encode(*arguments).roll(1, dims=1))
    assert llava.error(llava.start(), noise(20, 20), "what?") > 20 * TOLERANCE


@pytest.mark.parametrize("text_only", [False, True])
def test_the_published_llava_nests_its_tower(tmp_path, text_only):
    checkpoint, weights = Checkpoint("Llava", tmp_path), tmp_path / "model.safetensors"
    tensors = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): tensor
        for name, tensor in load_file(weights).items()
    }
    assert (
        "vision_tower.vision_model.pre_layrnorm.weight" in tensors
        and "language_model.lm_head.weight" in tensors
    )
    save_file(tensors, weights)
    content = ["what?"] if text_only else [noise(20, 20), "what?"]
    assert checkpoint.error(checkpoint.start(language_model_only=text_only), *content) < TOLERANCE


def check_that_images_are_refused(checkpoint):
    with pytest.raises(ValueError, match=r"takes no images|does not take"):
        checkpoint.error(checkpoint.start(), noise(20, 20))


def test_a_model_whose_images_change_its_mask_serves_text(tmp_path, caplog):
    check_that_images_are_refused(Checkpoint("PaliGemma", tmp_path))
    assert "text only, and no images: with an image, its decoder takes attention_mask" in caplog.text


@pytest.mark.nightly
def test_a_checkpoint_without_its_processor_serves_text(tmp_path, caplog):
    checkpoint = Checkpoint("Llava", tmp_path)
    for path in Path(tmp_path).glob("*processor_config.json"):
        path.unlink()
    check_that_images_are_refused(checkpoint)
    assert "serves text only" in caplog.text
