"""Records what transformers' video processors make of some clips, as video_reference.json.

They need torchvision, which paceline does not depend on. Where it is installed, run:
OUT=engine/tests/frontend/multimodal python engine/tests/frontend/multimodal/record_video_reference.py
"""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np

NUM_PIXEL_SAMPLES = 101
QWEN2 = {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 12}
QWEN3 = {"size": {"shortest_edge": 4096, "longest_edge": 32 * 32 * 96}}
# The family, its processor's settings, the clip's frames, rate, width and height, and the call's settings.
CASES = [
    ("qwen2_5_vl", QWEN2, (50, 10, 130, 70), {"fps": 2}),
    ("qwen2_5_vl", QWEN2, (97, 30000 / 1001, 40, 30), {"fps": 2}),
    ("qwen2_5_vl", QWEN2, (7, 25, 200, 260), {"fps": 2}),
    ("qwen2_5_vl", QWEN2, (61, 12, 64, 48), {"num_frames": 7}),
    ("qwen3_vl", QWEN3, (50, 10, 130, 70), {}),
    ("qwen3_vl", QWEN3, (122, 30000 / 1001, 200, 260), {}),
    ("qwen3_vl", QWEN3, (4, 25, 20, 12), {}),
    ("qwen3_vl", QWEN3, (26, 10, 100, 60), {}),
    ("qwen3_vl", QWEN3, (61, 12, 64, 48), {"fps": 0.5}),
    ("qwen3_vl", QWEN3, (96, 6, 300, 170), {"fps": 1}),
]


@cache
def clip(num_frames, width, height):
    """Return [frames, height, width, 3]: waves that move, under noise."""
    time, y, x, channel = np.ogrid[:num_frames, :height, :width, :3]
    waves = 128 + 90 * np.sin(x / 7 + y / 11 * (channel + 1) + time / 2)
    return (waves + (time * 31 + y * y * 7 + x * x * 13 + channel * 5) % 61 - 30).astype(np.uint8)


def pixel_samples(values):
    flat = np.asarray(values).ravel()
    return flat[np.arange(NUM_PIXEL_SAMPLES) * 104_729 % len(flat)].tolist()


def record(family, settings, shape, options):
    import transformers
    from transformers.video_utils import VideoMetadata

    name = "Qwen3VLVideoProcessor" if family == "qwen3_vl" else "Qwen2VLVideoProcessor"
    num_frames, fps, width, height = shape
    output = getattr(transformers, name)(**settings)(
        videos=[clip(num_frames, width, height)],
        video_metadata=[VideoMetadata(total_num_frames=num_frames, fps=fps)],
        do_sample_frames=True,
        return_metadata=True,
        **options,
    )
    return {
        "indices": [int(index) for index in output["video_metadata"][0].frames_indices],
        "grid": output["video_grid_thw"][0].tolist(),
        "pixels": [round(value, 3) for value in pixel_samples(output["pixel_values_videos"])],
    }


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(record(*case)) for case in CASES)
    Path(os.environ["OUT"], "video_reference.json").write_text(f"[\n{lines}\n]\n")
