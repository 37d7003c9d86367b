"""Reads the settings for videos out of vLLM's `mm_processor_kwargs` and `media_io_kwargs`."""

from collections.abc import Collection, Mapping
from typing import Any

from paceline.config import ConfigError
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

SAMPLING_OPTIONS = ("fps", "num_frames", "do_sample_frames")  # a single prompt may change these too
# The keys of mm_processor_kwargs that images have no use for.
VIDEO_ONLY_OPTIONS = (*SAMPLING_OPTIONS, "min_frames", "max_frames", "cap_pixels_per_frame", "videos_kwargs")
_VIDEOS_KWARGS = (*VIDEO_ONLY_OPTIONS[:-1], "size", "min_pixels", "max_pixels", "max_video_tokens")


def startup_video_options(config: FrontendConfig) -> dict[str, Any]:
    """Return the flags' changes to the checkpoint's video settings, by transformers' names."""
    media_io = _checked("media_io_kwargs", config.media_io_kwargs, ("video",))
    loader = _checked("media_io_kwargs.video", media_io.get("video", {}), ("fps", "num_frames"))
    # To vLLM's loader, num_frames is an upper bound, and -1 leaves either unset.
    options = {
        "max_frames" if name == "num_frames" else name: value for name, value in loader.items() if value != -1
    }
    options |= config.mm_processor_kwargs
    own = _checked("mm_processor_kwargs.videos_kwargs", options.pop("videos_kwargs", {}), _VIDEOS_KWARGS)
    options |= ({"size": size} if (size := pixel_bounds(own)) else {}) | own
    if "fps" in options and "num_frames" in options:
        raise ConfigError("a video is sampled by fps or by num_frames, not by both")
    return ({"num_frames": None} if "fps" in options else {}) | options


def prompt_video_options(given: Mapping[str, Any], index: int, num_videos: int) -> dict[str, Any]:
    """Return a prompt's own options for its video `index`. A list has a value for each video."""
    options = {}
    for name, value in given.items():
        if isinstance(value, list) and len(value) != num_videos:
            raise RequestError(
                f"{name} has {len(value)} values for {num_videos} videos.", "mm_processor_kwargs"
            )
        options[name] = value[index] if isinstance(value, list) else value
    return options


def pixel_bounds(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `size` that `options` give by their older names."""
    older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    return {bound: options[name] for name, bound in older.items() if name in options}


def _checked(name: str, options: Any, allowed: Collection[str]) -> dict[str, Any]:
    if not isinstance(options, dict):
        raise ConfigError(f"{name} must be a JSON object, not {options!r:.50}")
    if unknown := options.keys() - set(allowed):
        raise ConfigError(f"{name} takes {', '.join(allowed)}, not {min(unknown)}")
    return options
