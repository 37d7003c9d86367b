"""Reading video files, and refusing those that are bad or that name other files."""

import io
import socket
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from clips import EndlessSampler, encode, numbered_frames, numbers_of, video_url

from paceline.frontend.multimodal import videos
from paceline.frontend.multimodal.qwen_frame_sampling import Qwen3VLFrameSampler, QwenVideoSettings
from paceline.frontend.multimodal.video_processors import Qwen3VLVideoProcessor
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

av = pytest.importorskip("av")

UNSCALED = {"size": {"shortest_edge": 1, "longest_edge": 2**30}}
SAMPLER = Qwen3VLFrameSampler(
    msgspec.convert(Qwen3VLVideoProcessor.defaults | UNSCALED, QwenVideoSettings), 99, 999
)
FRAMES = numbered_frames(30)
H264 = dict(codec="libx264", pixels="yuv420p")


def read(url, sampler=SAMPLER, **options):
    return videos.open_video(url, sampler, videos.VideoMetadata(), FrontendConfig(**options))


class Unseekable(io.BytesIO):
    """A muxer cannot go back to write the length into the header, as in a browser's recording."""

    def seekable(self):
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        dict(format="mp4", **H264),
        dict(format="mov", codec="libx265", pixels="yuv420p10le", **{"x265-params": "log-level=none"}),
        dict(format="webm", codec="libvpx-vp9", pixels="yuv420p"),
        dict(format="webm", codec="libvpx", pixels="yuv420p", file=Unseekable()),
        dict(format="avi", codec="mjpeg", pixels="yuvj420p"),
        dict(format="avi", file=Unseekable(), **H264),
        dict(format="mpegts", **H264),
        dict(format="gif", codec="gif", pixels="gray"),
    ],
    ids=lambda settings: f"{settings['format']}-{settings['codec']}",
)
def test_every_container_gives_the_same_frames(settings):
    clip = read(video_url(encode(FRAMES, **settings)))
    assert (clip.total_num_frames, clip.fps) == (30, 10)
    assert clip.indices == [0, 6, 12, 17, 23, 29]
    assert numbers_of(clip.frames) == pytest.approx(clip.indices, abs=0.7)


def test_a_tag_need_not_be_utf_8():
    data = encode(FRAMES, "mp4", **H264)
    assert b"VideoHandler" in data
    assert read(video_url(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))).total_num_frames == 30


def test_a_phone_s_video_is_turned_upright():
    frames = np.zeros((4, 32, 64, 3), np.uint8)
    frames[:, :, :32] = 255  # the left half, which a quarter turn to the left puts at the bottom
    (frame, *_) = read(video_url(encode(frames, "mp4", display={"degrees": 90}, **H264))).frames
    assert frame.shape == (64, 32, 3)
    assert frame[:28].max() < 9 and frame[36:].min() > 246


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirrored_video_is_shown_as_ffmpeg_defines_it(degrees, flip):
    frames = np.zeros((4, 32, 64, 3), np.uint8)
    frames[:, :16, :16] = 255
    (frame, *_) = read(
        video_url(encode(frames, "mp4", display={"degrees": degrees, flip: True}, **H264))
    ).frames
    turned = np.rot90(frames[0], degrees // 90)
    assert np.abs(frame - np.flip(turned, int(flip == "hflip")).astype(float)).mean() < 3


def test_a_screen_recording_is_sampled_by_its_frames_own_times():
    """It has 24 frames in its first 2.4 seconds, and then six slides that stay for 5 seconds each."""
    clip = read(video_url(encode(FRAMES, ticks=[*range(24), *range(50, 301, 50)])))
    seconds = [index / clip.fps for index in clip.indices]
    shown = dict(zip(seconds, numbers_of(clip.frames), strict=True))
    assert seconds[-1] == pytest.approx(30) and set(range(24, 30)) <= set(shown.values())
    assert {number for second, number in shown.items() if 10 <= second < 14} == {25}


def test_a_recording_that_starts_between_key_frames_counts_only_what_decodes():
    data, cut = encode(FRAMES, g="10", bf="0", sc_threshold="0", **H264), io.BytesIO()
    with av.open(io.BytesIO(data)) as whole, av.open(cut, "w", "matroska") as output:
        stream = output.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[4:-1]:
            packet.stream = stream
            output.mux(packet)
    clip = read(video_url(cut.getvalue()))
    assert clip.total_num_frames == 20
    assert numbers_of(clip.frames) == pytest.approx([10, 16, 23, 29], abs=0.7)


def sound_only(with_cover=False):
    with av.open(file := io.BytesIO(), "w", "mp4" if with_cover else "matroska") as container:
        stream = container.add_stream("aac" if with_cover else "pcm_s16le", 8000, layout="mono")
        if with_cover:
            cover = container.add_stream("mjpeg", 1, width=32, height=32, pix_fmt="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic
            container.mux(
                [*cover.encode(av.VideoFrame.from_ndarray(FRAMES[9].copy(), "rgb24")), *cover.encode()]
            )
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (encode(FRAMES), {"max_image_pixels": 1023}, "32 by 32 pixels"),
        (encode(FRAMES), {"max_image_bytes": 50}, "limit of 50 bytes"),
        (encode(FRAMES), {"sampler": replace(SAMPLER, max_tokens=2)}, "6 frames take 3 tokens.* room for 2"),
        (encode(FRAMES), {"sampler": replace(SAMPLER, max_frame_tokens=0)}, "a frame takes 1 tokens"),
        (encode(numbered_frames(4, 402, 2)), {}, "200 times the other"),
        (encode(FRAMES, "mp4", **H264)[:900], {}, "damaged"),
        (encode(FRAMES, "avi", "huffyuv", pixels="rgb24"), {}, "codec is not supported"),
        (encode(FRAMES, "nut"), {}, "format is none of MP4"),
        (sound_only(), {}, "no video track"),
        (sound_only(with_cover=True), {}, "no video track"),
        (encode(FRAMES)[:-400], {}, "cut short"),
        (encode(FRAMES, "avi")[:-900], {}, "cut short"),
        (b"", {}, "format is none of"),
    ],
    ids=range(13),
)
def test_bad_videos_are_refused(data, options, cause):
    with pytest.raises(RequestError, match=f"A video cannot be used: .*{cause}"):
        read(video_url(data), **options)


def test_a_video_s_url_needs_the_allow_lists(tmp_path):
    (path := tmp_path / "clip.mkv").write_bytes(encode(FRAMES))
    assert read(path.as_uri(), allowed_local_media_path=str(tmp_path)).total_num_frames == 30
    with pytest.raises(RequestError, match="needs --allowed-local-media-path"):
        read(path.as_uri())
    with (
        socket.create_server(("127.0.0.1", 0)) as host,
        pytest.raises(RequestError, match="is not in --allowed"),
    ):
        read(f"http://127.0.0.1:{host.getsockname()[1]}/clip.mkv")


def test_a_file_cannot_make_ffmpeg_open_another_file_or_an_address(tmp_path, monkeypatch):
    from paceline.frontend.multimodal import video_decoding

    def decode(text):
        return video_decoding.decode_video(text.encode(), SAMPLER, 2**20)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(encode(FRAMES, "mpegts", **H264))
    script = "ffconcat version 1.0\nfile other.ts\n"
    with socket.create_server(("127.0.0.1", 0)) as host:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        targets = tmp_path / "other.ts", f"http://127.0.0.1:{host.getsockname()[1]}/other.ts"
        for text in (script, *map(playlist.format, targets)):
            with pytest.raises(ValueError, match="format is none of"):
                decode(text)
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()

    # The list of protocols would stop the script by itself, and without both lists it does read the file.
    monkeypatch.delitem(video_decoding._OPTIONS, "format_whitelist")
    with pytest.raises(ValueError, match="format is none of"):
        decode(script)
    monkeypatch.delitem(video_decoding._OPTIONS, "protocol_whitelist")
    assert decode(script).total_num_frames == 30


@pytest.mark.slow
def test_a_video_that_takes_too_long_costs_only_its_request(monkeypatch):
    url = video_url(encode(FRAMES))
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"more than 0\.1 s of CPU time"):
        patch.setattr(videos, "DECODE_SECONDS", 0.1)
        read(url, EndlessSampler())
    assert read(url).total_num_frames == 30
