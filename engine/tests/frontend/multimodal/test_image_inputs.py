"""Reading images, and what the chat route makes of them, on a scripted engine."""

import json
import struct
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module

import numpy as np
import openai
import pytest
import transformers
from http_client import Server
from pictures import data_url, file_of, noise, parts
from PIL import Image
from scripted import ScriptedEngine, threaded_server, wait_until, write_tokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.multimodal import fetching, images
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.ipc.protocol import Add

PICTURE = noise(5, 4)
TILES = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILES += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
FAMILIES = {
    "idefics3": ("<image>", 4, {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}),
    "qwen2_5_vl": ("<|image_pad|>", 20, {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 30}),
    "qwen3_vl": (
        "<|image_pad|>",
        20,
        {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 16384}},
    ),
    "gemma3": ("<start_of_image>", 4, {"size": {"height": 16, "width": 16}}),
    "gemma4": ("<|image|>", 70, {"patch_size": 2, "max_soft_tokens": 70}),
    "mistral3": ("[IMG]", 20, {"patch_size": 14, "size": {"longest_edge": 112}}),
}
MODEL_CONFIGS = {
    "gemma3": {"mm_tokens_per_image": 4},
    "mistral3": {"vision_config": {"patch_size": 14, "image_size": 112}},
}
NAMED_TOKENS = {
    "gemma3": dict(
        boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>"
    ),
    "gemma4": dict(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>")
    | dict(boa_token="<|audio>", audio_token="<|audio|>", eoa_token="<audio|>"),
    "mistral3": dict(image_token="[IMG]", row_token="[IMG_BREAK]", end_token="[IMG_END]"),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ 'TOKEN' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
)


def pixels(url, **options):
    return np.asarray(images.open_image(url, FrontendConfig(**options))).tolist()


def test_pictures_come_out_as_a_viewer_shows_them():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter
    assert pixels(data_url(file_of(PICTURE, exif=exif))) == np.rot90(PICTURE, -1).tolist()
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 8, 7, 1, 2, 3])
    for data, wanted in [
        (file_of(palette, transparency=0), [[255, 255, 255], [1, 2, 3]]),
        (file_of(palette, "GIF"), [[9, 8, 7], [1, 2, 3]]),
        (file_of(Image.new("RGBA", (1, 1), (255, 0, 0, 51))), [[255, 204, 204]]),
        (file_of(Image.new("LA", (1, 1), (0, 0))), [[255, 255, 255]]),
        (file_of(Image.new("I;16", (1, 1), 0x4000)), [[64, 64, 64]]),
        (file_of(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG"), [[0, 255, 255]]),
    ]:
        assert pixels(data_url(data)) == [wanted]


def png_with(kind, content, checksum=None, **options):
    """Return PICTURE as a PNG with one more chunk after its header."""
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    data = file_of(PICTURE, **options)
    return data[:33] + len(content).to_bytes(4) + kind + content + checksum.to_bytes(4) + data[33:]


def exif_block(*entries):
    """Return a little-endian EXIF block of (tag, type, value) entries."""
    fields = b"".join(struct.pack("<HHII", tag, kind, 1, value) for tag, kind, value in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


TURNED = (0x0112, 3, 6)


@pytest.mark.parametrize(
    ("data", "quarter_turns"),
    [
        (png_with(b"eXIf", b"not a TIFF header"), 0),
        (png_with(b"eXIf", exif_block(TURNED), checksum=0), 0),
        (png_with(b"eXIf", exif_block(TURNED, (0x011A, 2, ord("x")))), -1),  # a resolution that is text
        (png_with(b"tEXt", b"a\0b", checksum=0, exif=exif_block(TURNED)), -1),
        (png_with(b"pHYs", b"\0"), 0),
        (png_with(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))), 0),
        (file_of(PICTURE, "WEBP", lossless=True, exif=b"not a TIFF header"), 0),
    ],
    ids=["exif header", "exif checksum", "exif tag", "text checksum", "resolution", "huge text", "webp"],
)
def test_bad_metadata_never_rejects_good_pixels(data, quarter_turns):
    assert pixels(data_url(data)) == np.rot90(PICTURE, quarter_turns).tolist()


@pytest.mark.parametrize(
    "segment", [b"\xff\xe0\0\x06JFIF", b"\xff\xee\0\x07Adobe", b"\xff\xe1\0\x09Exif\0\0x"]
)
def test_a_damaged_segment_leaves_a_jpeg_as_it_was(segment):
    data = file_of(PICTURE, "JPEG")
    assert pixels(data_url(data[:2] + segment + data[2:])) == pixels(data_url(data))


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        (data_url(file_of(PICTURE)), {"max_image_pixels": 19}, "5 by 4 pixels"),
        (data_url(file_of(PICTURE)), {"max_image_bytes": 50}, "limit of 50 bytes"),
        (data_url(file_of(Image.new("1", (1, 65_536)))), {}, "a side may have at most 65535"),
        (data_url(file_of(PICTURE)[:60]), {}, "truncated"),
        (data_url(file_of(PICTURE, "TIFF")), {}, "none of JPEG"),
        ("data:image/png;base64,a", {}, "cannot be read"),
        (data_url(file_of(PICTURE)).replace("A", "%41"), {}, "Only base64"),
        ("data:image/png,a", {}, "must be in base64"),
        ("picture.png", {}, "must start with"),
        (None, {}, "must be given as a URL"),
    ],
    ids=range(10),
)
def test_bad_images_are_refused(url, options, cause):
    with pytest.raises(RequestError, match=cause):
        pixels(url, **options)


def test_local_files_come_only_from_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "in").mkdir()
    (tmp_path / "inner").mkdir()
    for name in ("in/a b.png", "inner/out.png"):
        PICTURE.save(tmp_path / name)
    (allowed / "link.png").symlink_to(tmp_path / "inner/out.png")
    url = (allowed / "a b.png").as_uri()
    assert pixels(url, allowed_local_media_path=str(allowed)) == np.asarray(PICTURE).tolist()
    with pytest.raises(RequestError, match="needs --allowed-local-media-path"):
        pixels(url)
    for name in ("inner/out.png", "in/../inner/out.png", "in/link.png", "in/missing.png", "in"):
        with pytest.raises(RequestError, match="no file under"):
            pixels(f"file://{tmp_path}/{name}", allowed_local_media_path=str(allowed))


def test_remote_images_come_only_from_allowed_hosts(monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moved = {"/moved": "/a.png?v=1", "/away": f"http://localhost:{port}/never", "/2": "/moved"}
            moved |= {"/3": "/2", "/4": "/3"}
            self.send_response(302 if self.path in moved else 200 if "/a.png" in self.path else 404)
            if "cut" in self.path:
                self.send_header("Content-Length", len(file_of(PICTURE)) + 7)
            self.send_header("Location", moved.get(self.path, ""))
            self.end_headers()
            self.wfile.write(file_of(PICTURE))

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        port, allowed = host.server_port, {"allowed_media_domains": ["127.0.0.1"]}
        url = f"http://127.0.0.1:{port}"
        assert pixels(f"{url}/3", **allowed) == np.asarray(PICTURE).tolist()
        for target, options, cause in [
            (f"{url}/never", {}, "'127.0.0.1' is not in --allowed-media-domains"),
            (f"{url}/away", allowed, "'localhost' is not in"),
            (f"http://127.0.0.1@localhost:{port}/never", allowed, "'localhost' is not in"),
            (f"{url}/4", allowed, "more than 3 times"),
            (f"{url}/a.png?cut", allowed, "ended 7 bytes early"),
            (f"{url}/gone", allowed, "status 404"),
            (f"{url}/moved", allowed | {"max_image_bytes": 50}, "limit of 50 bytes"),
            (f"{url}/moved", allowed | {"media_url_allow_redirects": False}, "redirects, which"),
        ]:
            with pytest.raises(RequestError, match=cause):
                pixels(target, **options)
        monkeypatch.setattr(fetching, "monotonic", iter([0, 10.1]).__next__)
        with pytest.raises(RequestError, match="takes more than 10 s"):
            pixels(f"{url}/moved", **allowed)
        host.shutdown()
    assert "/never" not in asked


def test_a_text_model_does_not_drop_an_image(server):
    with pytest.raises(openai.BadRequestError, match="does not take content of type 'image_url'"):
        server.chat(parts(PICTURE, "what?"))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    servers = {}
    with ExitStack() as stack:
        for family, (token, longest, settings) in FAMILIES.items():
            folder = tmp_path_factory.mktemp(family)
            named = NAMED_TOKENS.get(family, {}).values()
            write_tokenizer(folder, add_bos=False, special=[token, "<|video_pad|>", *TILES, *named])
            template = {"chat_template": TEMPLATE.replace("TOKEN", token)}
            files = {
                "config": {"model_type": family} | MODEL_CONFIGS.get(family, {}),
                "preprocessor_config": settings,
                "chat_template": template,
            }
            for name, content in files.items():
                (folder / f"{name}.json").write_text(json.dumps(content))
            loop = ScriptedEngine(512, media="image", max_media_length=longest)
            url = stack.enter_context(threaded_server(loop, folder, limit_mm_per_prompt={"image": 3}))
            servers[family] = Server(url, loop)
            servers[family].folder = folder
        yield servers


def pixtral_processor_class():
    """Its module takes one function from the image processor that needs torchvision. Pillow's has it too."""
    package = "transformers.models.pixtral"
    pillow_module = import_module(f"{package}.image_processing_pil_pixtral")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, f"{package}.image_processing_pixtral", pillow_module)
        return import_module(f"{package}.processing_pixtral").PixtralProcessor


def reference_inputs(family, folder, text, pictures):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=NAMED_TOKENS.get(family, {})
    )
    if family == "idefics3":
        tiler = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        return transformers.Idefics3Processor(tiler, tokenizer, image_seq_len=4)(text=text, images=pictures)

    if family == "gemma3":
        squarer = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        return transformers.Gemma3Processor(squarer, tokenizer, image_seq_length=4)(
            text=text, images=pictures
        )
    if family == "mistral3":
        resizer = transformers.PixtralImageProcessorPil.from_pretrained(folder)
        processor = pixtral_processor_class()(resizer, tokenizer, patch_size=14, spatial_merge_size=2)
        return processor(text=text, images=pictures)

    class WithoutVideo:  # video processors need torchvision
        def check_argument_for_proper_class(self, *_):
            pass

    if family == "gemma4":
        patcher = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
        processor = type("Gemma4", (WithoutVideo, transformers.Gemma4Processor), {})(
            None, patcher, tokenizer, None
        )
    else:
        patcher = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        original = transformers.Qwen3VLProcessor if family == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
        processor = type("Qwen", (WithoutVideo, original), {})(patcher, tokenizer)
    return processor(text=text, images=pictures, padding=False)


def without_padding(inputs):
    """Return a processor's pixel values, without what pads them to one shape, and its grids of patches."""
    values = inputs["pixel_values"]
    if "image_sizes" in inputs:
        sizes = zip(values, inputs["image_sizes"], strict=True)
        return [each[:, :height, :width] for each, (height, width) in sizes], []
    if "image_position_ids" in inputs:
        positions = np.asarray(inputs["image_position_ids"])
        grids = [[1, last_row + 1, last_column + 1] for last_column, last_row in positions.max(1).tolist()]
        return [np.asarray(values)[positions[..., 0] >= 0]], grids
    return [values], np.asarray(inputs.get("image_grid_thw", [])).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_pixels_are_the_processors(seeing, family):
    server, token = seeing[family], FAMILIES[family][0]
    pictures = [noise(130, 70), noise(3, 3, 1), noise(1, 40, 2)]
    content = parts(pictures[0], "and\n", *pictures[1:], "differ?")
    reply = server.chat(content, max_tokens=1, n=2)
    wanted = reference_inputs(family, server.folder, f"user:{token}and\n{token}{token}differ?;", pictures)
    *_, first, request = server.loop.added
    assert request.prompt == list(wanted["input_ids"][0])
    assert reply.usage.prompt_tokens == len(request.prompt)
    pixel_values, grids = without_padding(wanted)
    assert b"".join(each.values for each in request.media) == b"".join(
        np.float32(each).tobytes() for each in pixel_values
    )
    assert [list(each.grid) for each in request.media if each.grid] == grids
    assert all(each.indivisible == family.startswith("gemma") for each in request.media)
    covered = [at for each in request.media for at in range(each.start, each.start + each.length)]
    spanned = {request.prompt[at] for at in covered}
    assert covered == [at for at, id in enumerate(request.prompt) if id in spanned]
    assert len(spanned) == (3 if family == "mistral3" else 1)
    assert len({each.key for each in request.media}) == len({each.values for each in request.media})
    assert not any(each.values for sent in Add.of([first, request]).requests for each in sent.media)

    messages = [{"role": "user", "content": content}]
    assert server.fetch("/tokenize", {"messages": messages})[1]["tokens"] == request.prompt
    item = {"type": "input_image", "image_url": data_url(file_of(pictures[0]))}
    server.client.responses.create(
        model="tiny", input=[{"role": "user", "content": [item]}], max_output_tokens=1
    )
    assert server.loop.added[-1].media[0] == request.media[0]


@pytest.mark.slow
def test_with_string_content_the_placeholders_come_first(seeing):
    config = FrontendConfig(chat_template="{{ messages[0].content }}", chat_template_content_format="string")
    template = Assets(EngineConfig(model=str(seeing["idefics3"].folder)), config).template
    assert template.render([{"role": "user", "content": parts("a", PICTURE, "b")}]) == "<image>\na\nb"


@pytest.mark.slow
def test_prompts_that_would_break_a_step_are_refused(seeing):
    server = seeing["qwen2_5_vl"]
    for content, fields, cause in [
        (parts(PICTURE, "<|image_pad|>"), {}, "may not spell that token"),
        (parts(*[PICTURE] * 4), {}, "at most 3 images"),
        (parts(PICTURE, "a"), {"truncate_prompt_tokens": 4}, "would cut an image"),
        (parts(noise(140, 140)), {}, "takes 25 tokens"),
        (parts(noise(300, 1)), {}, "aspect ratio"),
        ([{"type": "image_url"}], {}, "given as a URL"),
        ([{"type": "input_audio"}], {}, "does not take content"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(content, **fields)
    server.chat("<|image_pad|>", max_tokens=1)
    assert server.loop.added[-1].media == ()
    for options, cause in [({"patch_size": 7}, "not patch_size"), ({"max_pixels": "many"}, "cannot run")]:
        with pytest.raises(ConfigError, match=cause):
            Assets(EngineConfig(model=str(server.folder)), FrontendConfig(mm_processor_kwargs=options))


@pytest.mark.slow
def test_text_may_not_spell_any_token_of_an_image(seeing):
    for family, token in {"gemma3": "<image_soft_token>", "mistral3": "[IMG_BREAK]"}.items():
        with pytest.raises(openai.BadRequestError, match="may not spell"):
            seeing[family].chat(parts(PICTURE, token))


@pytest.mark.slow
def test_processor_settings_overrule_the_checkpoints(seeing):
    def length(family, **options):
        config = FrontendConfig(mm_processor_kwargs=options)
        processor = Assets(EngineConfig(model=str(seeing[family].folder)), config).image_processor
        info = ScriptedEngine(512, max_media_length=512).info
        return processor.expand_prompt(processor.token, [noise(256, 256)], info)[1][0].length

    assert (length("qwen3_vl"), length("qwen3_vl", min_pixels=4096, max_pixels=9216)) == (16, 9)
    assert length("qwen3_vl", max_pixels=9216) == 9
    assert (length("gemma4"), length("gemma4", max_soft_tokens=140)) == (64, 121)
    assert (length("mistral3"), length("mistral3", size={"longest_edge": 56})) == (20, 6)
    with pytest.raises(ConfigError, match="longer than the model's 112 pixels"):
        length("mistral3", size={"longest_edge": 224})


def test_the_language_model_alone_needs_no_image_processor(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4"}))
    engine = EngineConfig(model=str(tmp_path))
    assert Assets(engine, FrontendConfig(language_model_only=True)).image_processor is None
    with pytest.raises(ConfigError, match="--language-model-only"):
        Assets(engine, FrontendConfig())


@pytest.mark.slow
def test_other_requests_go_on_while_an_image_is_read(seeing, monkeypatch):
    server, waiting, done = seeing["idefics3"], [], threading.Event()
    monkeypatch.setattr(images, "fetch", lambda *_: waiting.append(1) or (done.wait(60) and file_of(PICTURE)))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.chat, parts(PICTURE), max_tokens=1)
        wait_until(lambda: waiting)
        assert len(server.stream_chat(max_tokens=3)) and not slow.done()
        done.set()
        assert slow.result().usage.completion_tokens == 1
