"""Chooses the image and video processors for a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:
    from paceline.frontend.multimodal.image_processors import ImageProcessor
    from paceline.frontend.multimodal.video_processors import VideoProcessor

# By model_type, the class in image_processors.py.
IMAGE_PROCESSORS = {
    "gemma3": "Gemma3ImageProcessor",
    "gemma4": "Gemma4ImageProcessor",
    "gemma4_unified": "Gemma4ImageProcessor",
    "idefics3": "Idefics3ImageProcessor",
    "mistral3": "PixtralImageProcessor",
    "qwen2_5_vl": "Qwen2VLImageProcessor",
    "qwen2_vl": "Qwen2VLImageProcessor",
    "qwen3_5": "Qwen2VLImageProcessor",
    "qwen3_5_moe": "Qwen2VLImageProcessor",
    "qwen3_vl": "Qwen2VLImageProcessor",
    "qwen3_vl_moe": "Qwen2VLImageProcessor",
    "smolvlm": "Idefics3ImageProcessor",
}
# Our own code serves these without their towers. Any other type is transformers' to run.
TEXT_ONLY = ("llama4",)
# By model_type, the class in video_processors.py.
VIDEO_PROCESSORS = {
    "qwen2_5_vl": "Qwen25VLVideoProcessor",
    "qwen2_vl": "Qwen2VLVideoProcessor",
    "qwen3_5": "Qwen3VLVideoProcessor",
    "qwen3_5_moe": "Qwen3VLVideoProcessor",
    "qwen3_vl": "Qwen3VLVideoProcessor",
    "qwen3_vl_moe": "Qwen3VLVideoProcessor",
}


def load_image_processor(
    model_config: dict[str, Any], folder: Path, tokenizer: Tokenizer, config: FrontendConfig
) -> "ImageProcessor | None":
    """Return None for a model that takes no images. `model_config` is the contents of config.json."""
    if config.language_model_only or model_config.get("vision_config", {}) is None:
        return None
    if not (name := IMAGE_PROCESSORS.get(str(model_config.get("model_type")))):
        if "vision_config" not in model_config or model_config.get("model_type") in TEXT_ONLY:
            return None
        from paceline.frontend.multimodal.auto_processor import load_auto_processor

        return load_auto_processor(folder, tokenizer, config)
    from paceline.frontend.multimodal import image_processors  # brings in Pillow and transformers

    return getattr(image_processors, name)(folder, tokenizer, config, model_config)


def load_video_processor(
    model_config: dict[str, Any], folder: Path, tokenizer: Tokenizer, config: FrontendConfig
) -> "VideoProcessor | None":
    """Return None for a model that takes no videos."""
    name = VIDEO_PROCESSORS.get(str(model_config.get("model_type")))
    if not name or config.language_model_only or model_config.get("vision_config", {}) is None:
        return None
    from paceline.frontend.multimodal import video_processors

    processor_class = getattr(video_processors, name)
    if tokenizer.token_id(processor_class.token) is None:
        return None
    return processor_class(folder, tokenizer, config, model_config)
