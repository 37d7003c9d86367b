"""Videos for tests, and the folder of a model that takes them."""

import base64
import io
import json

import numpy as np
from scripted import write_tokenizer

VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    f"{{{{ {{'image': '{IMAGE}', 'video': '{VIDEO}'}}.get(part.type) or part.text }}}}"
    "{% endfor %};{% endfor %}"
)


class EndlessSampler:
    """Keeps a decoding helper busy for ever, so that it passes its time limit on any machine."""

    def frame_indices(self, total_num_frames, fps):
        while True:
            pass


def numbered_frames(count, width=32, height=32):
    """Return frames whose brightness is 4 times their number, which survives a lossy codec."""
    return np.broadcast_to(np.uint8(np.arange(count) * 4)[:, None, None, None], (count, height, width, 3))


def numbers_of(frames):
    return (frames.mean((1, 2, 3)) / 4).tolist()


def encode(
    frames,
    format="matroska",
    codec="ffv1",
    rate=10,
    pixels="bgr0",
    display=None,
    file=None,
    ticks=None,
    **options,
):
    """Return a video file. The defaults are lossless. `ticks` are the frames' times, in 1 / `rate`."""
    import av

    file = file or io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if display:
            stream.set_display_rotation(**display)
        for index, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(values), "rgb24")
            frame.pts = ticks[index] if ticks else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def video_url(data):
    return "data:video/mp4;base64," + base64.b64encode(data).decode()


def video_part(url):
    return {"type": "video_url", "video_url": {"url": url}}


def write_processor(folder, image_settings, video_settings=None):
    """Write the tokenizer and the processors' files of a Qwen model, and return the tokenizer."""
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    if video_settings:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video_settings))
    return write_tokenizer(folder, add_bos=False, template=TEMPLATE, special=special)
