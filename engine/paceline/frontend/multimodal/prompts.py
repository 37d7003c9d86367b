"""A prompt's images and videos: as the request gives them, and as placeholders and encoder inputs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from paceline.frontend.assets import Assets
from paceline.frontend.multimodal.placeholders import locate_placeholders
from paceline.frontend.multimodal.video_options import SAMPLING_OPTIONS
from paceline.frontend.params import RequestError
from paceline.messages import EngineInfo, Media


@dataclass(frozen=True)
class MultiModalData:
    """Each image is a URL or a Pillow image, and each video a URL or its frames."""

    images: Sequence[Any] = ()
    videos: Sequence[Any] = ()
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)  # how this prompt samples its videos

    def __post_init__(self) -> None:
        options = self.mm_processor_kwargs
        if not isinstance(options, Mapping) or options.keys() - set(SAMPLING_OPTIONS):
            cause = f"A prompt's mm_processor_kwargs may hold only {', '.join(SAMPLING_OPTIONS)}."
            raise RequestError(cause, "mm_processor_kwargs")

    @classmethod
    def read(cls, multi_modal_data: Any, mm_processor_kwargs: Any) -> "MultiModalData":
        """Read those two fields of a prompt of the Python API."""
        data, options = multi_modal_data or {}, mm_processor_kwargs or {}
        if not isinstance(data, Mapping) or data.keys() - {"image", "video"}:
            raise RequestError("multi_modal_data may hold only image and video.", "prompt")
        images, videos = data.get("image", []), data.get("video", [])
        is_one_video = not isinstance(videos, list) or (videos and _is_frame(videos[0]))
        return cls(
            images if isinstance(images, list) else [images], [videos] if is_one_video else videos, options
        )

    def __bool__(self) -> bool:
        return bool(self.images or self.videos)


def _is_frame(item: Any) -> bool:
    """Return whether it is a Pillow image or an array of one picture. A list of those is a single video."""
    return hasattr(item, "getbands") or getattr(item, "ndim", 0) == 3


class MultiModalPrompt:
    """Reads a prompt's media. Its `text` is the prompt with every placeholder token written out."""

    def __init__(
        self, prompt: str | list[int], data: MultiModalData, assets: Assets, info: EngineInfo
    ) -> None:
        if not isinstance(prompt, str):
            raise RequestError("A prompt with images or videos must be text.", "prompt")
        self.text = prompt
        # For images and for videos: the ids of their placeholders, and their encoder inputs.
        self._inputs: list[tuple[Container[int | None], list[Media]]] = []
        if data.images:
            if info.media != "image" or not (images := assets.image_processor):
                raise RequestError("This model does not take images.", "messages")
            self.text, media = images.expand_prompt(self.text, list(data.images), info)
            self._inputs.append((images.span_ids, media))
        if data.videos:
            if info.media != "image" or not (videos := assets.video_processor):
                raise RequestError("This model does not take videos.", "messages")
            self.text, media = videos.expand_prompt(self.text, data.videos, data.mm_processor_kwargs, info)
            self._inputs.append((videos.span_ids, media))

    def locate(self, token_ids: list[int]) -> tuple[Media, ...]:
        """Return the encoder inputs in the order of the tokenised `text`, each with its place in it."""
        located = [each for ids, media in self._inputs for each in locate_placeholders(token_ids, ids, media)]
        return tuple(sorted(located, key=attrgetter("start")))
