"""The front end's settings, which both the server and the Python API take."""

# ruff: noqa: RUF009 (`option` makes a field)

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline.config import ConfigError

_MAX_IMAGES = 32
_MAX_VIDEOS = 8


def option(default: Any, help: str) -> Any:
    """Return a dataclass field that carries its line for `--help`."""
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    tokenizer: str | None = option(None, "name or folder of the tokenizer, if not the model's")
    tokenizer_revision: str | None = option(None, "branch, tag or commit of the tokenizer")
    skip_tokenizer_init: bool = option(False, "load no tokenizer: take and return only token ids")
    chat_template: str | None = option(None, "a Jinja chat template, or the path of one")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "how the chat template is given a message's content: as a string, or as OpenAI's parts"
    )
    default_chat_template_kwargs: dict[str, Any] = option({}, "variables for the chat template, as JSON")
    tool_call_parser: str | None = option(
        None, "how the model writes tool calls (default: found from the checkpoint)"
    )
    reasoning_parser: str | None = option(
        None, "how the model marks its reasoning (default: found from the checkpoint)"
    )
    generation_config: str = option("auto", "sampling defaults: auto (the model's), vllm (none) or a folder")
    override_generation_config: dict[str, Any] = option({}, "sampling defaults of your own, as JSON")
    max_logprobs: int = option(20, "the most log-probabilities that a request may ask for at one position")
    stream_interval: int = option(1, "tokens that a stream gathers for each chunk after its first")
    language_model_only: bool = option(False, "load no vision tower, and refuse images and audio")
    allowed_media_domains: list[str] = option([], "hosts that media may be fetched from (default: none)")
    allowed_local_media_path: str | None = option(None, "a folder that file:// URLs may read media from")
    limit_mm_per_prompt: dict[str, int] = option(
        {"image": _MAX_IMAGES, "video": _MAX_VIDEOS}, "the most images and videos in a prompt"
    )
    max_image_bytes: int = option(16 * 2**20, "the largest image or video file")
    max_image_pixels: int = option(2**26, "the most pixels in an image, or in a frame of a video")
    image_fetch_timeout: float = option(10.0, "seconds that fetching an image or a video may take")
    media_url_allow_redirects: bool = option(True, "let a media URL redirect to another allowed URL")
    mm_processor_kwargs: dict[str, Any] = option(
        {}, "changes to the image and video processors' sizes, as JSON"
    )
    media_io_kwargs: dict[str, Any] = option({}, "how a video's frames are sampled, as JSON")

    def __post_init__(self) -> None:
        for name in ("max_logprobs", "max_images", "max_videos", "max_image_bytes", "max_image_pixels"):
            if getattr(self, name) < 0:
                raise ConfigError(f"{name} must be at least 0, not {getattr(self, name)}")
        for name in ("stream_interval", "image_fetch_timeout"):
            if not 0 < getattr(self, name) < 2**31:
                raise ConfigError(f"{name} must be a positive number, not {getattr(self, name)}")
        if unknown := self.limit_mm_per_prompt.keys() - {"image", "video", "audio"}:
            raise ConfigError(f"limit_mm_per_prompt knows image, video and audio, not {min(unknown)}")
        if self.allowed_local_media_path and not Path(self.allowed_local_media_path).is_dir():
            raise ConfigError(f"allowed_local_media_path {self.allowed_local_media_path} is not a folder")

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", _MAX_IMAGES)

    @property
    def max_videos(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("video", _MAX_VIDEOS)

    @property
    def accepts_audio(self) -> bool:
        return not self.language_model_only and self.limit_mm_per_prompt.get("audio") != 0


def read_text(path: Path) -> str:
    """Return the text of a file that the user wrote, or raise an error that names it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} must be saved as UTF-8: {error}") from None
    if "\0" in text:  # as in UTF-16 with no byte-order mark
        raise ConfigError(f"{path} must be saved as UTF-8: it holds a NUL")
    return text
