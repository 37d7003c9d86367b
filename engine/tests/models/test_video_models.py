"""Chats with videos on tiny random Qwen models, against transformers' processors and models."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from clips import IMAGE, VIDEO, write_processor
from pictures import noise
from tiny_engines import TOLERANCE
from tiny_hybrids import HYBRIDS
from tiny_media_models import CONFIGS, QWEN_TOWER
from tiny_models import randomize
from transformers.video_utils import VideoMetadata

from paceline import LLM, SamplingParams
from paceline.frontend.multimodal.video_processors import Qwen25VLVideoProcessor

pytestmark = pytest.mark.slow

QWEN2_TOWER = dict(depth=2, embed_dim=32, hidden_size=96, num_heads=2, patch_size=4)
MODELS = {
    "Qwen2VL": CONFIGS["Qwen2_5_VL"] | dict(vision_config=QWEN2_TOWER),
    "Qwen2_5_VL": CONFIGS["Qwen2_5_VL"],
    "Qwen3VL": CONFIGS["Qwen3VL"],
    "Qwen3_5": dict(
        text_config=HYBRIDS["qwen3.5"][1], vision_config=QWEN_TOWER | dict(out_hidden_size=64, patch_size=4)
    ),
}
SETTINGS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2**16}}
CONTEXT = 256
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)


def video(num_frames, width, height, fps, step):
    """Return frames and their metadata: every `step`th frame of a video."""
    frames = np.stack([noise(width, height, seed) for seed in range(num_frames)])
    indices = list(range(0, num_frames * step, step))
    return frames, dict(fps=fps, total_num_frames=num_frames * step, frames_indices=indices)


class Model:
    def __init__(self, name, folder):
        tokenizer = write_processor(folder, SETTINGS, SETTINGS)
        ids = {f"{kind}_token_id": tokenizer.token_to_id(f"<|{kind}_pad|>") for kind in ("image", "video")}
        settings = deepcopy(MODELS[name]) | ids
        settings["text_config"]["max_position_embeddings"] = CONTEXT
        torch.manual_seed(0)
        model = getattr(transformers, f"{name}ForConditionalGeneration")(
            getattr(transformers, f"{name}Config")(**settings)
        )
        self.model = randomize(model).eval().requires_grad_(False)
        model.get_output_embeddings().weight[list(ids.values())] = 0  # so that no reply has a placeholder
        model.save_pretrained(folder)
        self.name, self.folder = name, folder
        # A step takes less than a video, and ends inside one of its temporal patches.
        sizes = dict(max_num_batched_tokens=19, max_num_seqs=8, block_size=16, num_gpu_blocks_override=256)
        self.llm = LLM(str(folder), dtype="float32", **sizes)

    def processor(self, clips):
        """Return transformers' processor. Its part that needs torchvision has tests of its own, so it is
        replaced by the image processor, which makes the same patches of each frame."""
        patcher = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        if self.name.startswith("Qwen3"):
            patcher_of_frames = transformers.Qwen2VLImageProcessorPil(
                **SETTINGS, image_mean=0.5, image_std=0.5
            )
        else:
            patcher_of_frames = patcher
        values, grids = [], []
        for frames, _ in clips:
            output = patcher_of_frames(
                [*frames, frames[-1]][: len(frames) + len(frames) % 2], return_tensors="pt"
            )
            _, rows, columns = output["image_grid_thw"][0].tolist()
            # An image fills both frames of a temporal patch. Take one from each of two images.
            pairs = output["pixel_values"].view(-1, 2, rows * columns, 3, 2, 16)[..., 0, :]
            values.append(pairs.permute(0, 2, 3, 1, 4).reshape(-1, 96))
            grids.append([len(pairs), rows, columns])
        output = dict(pixel_values_videos=torch.cat(values), video_grid_thw=torch.tensor(grids))
        output["video_metadata"] = [VideoMetadata(**deepcopy(metadata)) for _, metadata in clips]

        class Videos(SimpleNamespace):
            def __call__(self, *_, **__):
                return transformers.BatchFeature(output)

        name = "Qwen3VL" if self.name == "Qwen3_5" else self.name
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        return type("Processor", (getattr(transformers, f"{name}Processor"),), unchecked)(
            image_processor=patcher,
            tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(self.folder),
            video_processor=Videos(merge_size=2, temporal_patch_size=2),
        )

    def error(self, text, clips, images=None):
        """Return how far the reply's log-probabilities are from transformers', once the prompts agree."""
        data = {"video": clips} | ({"image": images} if images else {})
        (output,) = self.llm.generate({"prompt": text, "multi_modal_data": data}, PARAMS, use_tqdm=False)
        videos = [frames for frames, _ in clips]
        inputs = self.processor(clips)(text=[text], images=images, videos=videos, return_tensors="pt")
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        (reply,) = output.outputs
        tokens = torch.tensor([reply.token_ids[:-1]])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], tokens], 1)
        inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], tokens * 0], 1)
        inputs = {
            name: value for name, value in inputs.items() if name not in ("attention_mask", "video_metadata")
        }
        self.model.base_model.rope_deltas = None  # Qwen remembers the last call's
        expected = self.model(**inputs, use_cache=False).logits[0, -4:].log_softmax(-1).max(1).values
        actual = [table[id].logprob for id, table in zip(reply.token_ids, reply.logprobs, strict=True)]
        return (expected - torch.tensor(actual)).abs().max()


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("model", MODELS, indirect=True)
def test_matches_transformers(model):
    clips = [video(7, 24, 16, fps=30000 / 1001, step=11), video(2, 8, 40, fps=25, step=1)]
    assert model.error(f"See {VIDEO} and {IMAGE}{VIDEO}?", clips, [noise(16, 24)]) < TOLERANCE
    # The same frames at other times must not be taken from the prefix cache. These lie so far apart that
    # under Qwen2.5-VL their positions pass the context's end.
    clips[0] = video(7, 24, 16, fps=1, step=30)
    assert model.error(f"See {VIDEO} and {IMAGE}{VIDEO}?", clips, [noise(16, 24)]) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["Qwen2_5_VL", "Qwen3VL"], indirect=True)
def test_a_short_video_with_no_markers(model):
    """Older versions of transformers agree on this one. They keep Qwen3-VL's markers around a video, and
    resume the text past its longer side, however far its time has run."""
    assert model.error("See <|video_pad|>?", [video(4, 64, 16, fps=2, step=1)]) < TOLERANCE


@pytest.mark.parametrize("model", ["Qwen2_5_VL"], indirect=True)
def test_a_wrong_clock_is_noticed(model, monkeypatch):
    monkeypatch.setattr(Qwen25VLVideoProcessor, "_time_interval", lambda *_: 1)
    assert model.error(f"{VIDEO}?", [video(6, 16, 16, fps=2, step=1)]) > 20 * TOLERANCE
