"""Published pooling, image and speech checkpoints, from the `openai` client to transformers' answers."""

import io
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from http_client import Server
from pictures import parts
from PIL import Image
from scripted import threaded_server

from paceline import LLM, PoolingParams, SamplingParams

pytestmark = pytest.mark.slow

TEXTS = ["Berlin has 3.5 million inhabitants.", "What a dreadful film!", "", "Très bien, 猫. " * 12]


@contextmanager
def served(llm, name, **options):
    """Serve the engine of `llm`, so that the model loads once for both."""
    with threaded_server(llm._engine_core, name, **options) as url:
        yield Server(url)


def load(name, **options):
    return LLM(name, dtype="float32", **options)


@torch.no_grad()
def reference(kind, name, *texts, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        *texts, padding=True, return_tensors="pt", **options
    )
    return kind.from_pretrained(name, dtype="float32")(**inputs)[0], inputs["attention_mask"]


def test_minilm_embeds():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "word " * 300]
    states, mask = reference(transformers.AutoModel, name, texts, truncation=True, max_length=256)
    sums = (states * mask[..., None]).sum(1)
    wanted, short = (torch.nn.functional.normalize(each).numpy() for each in (sums, sums[:, :64]))
    llm = load(name)
    results = llm.embed(texts, pooling_params=PoolingParams(dimensions=64), truncate_prompt_tokens=-1)
    np.testing.assert_allclose([each.outputs.embedding for each in results], short, atol=1e-4)
    scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS)]
    np.testing.assert_allclose(scores, wanted[:4] @ wanted[0], atol=1e-4)
    with pytest.raises(ValueError, match="cannot generate text"):
        llm.generate("a")
    with served(llm, name) as server:
        cut = {"truncate_prompt_tokens": -1}
        reply = server.client.embeddings.create(model="tiny", input=texts, extra_body=cut)
        assert server.fetch("/metrics")[0] == 200  # an encoder has no cache to take a share of
    np.testing.assert_allclose([each.embedding for each in reply.data], wanted, atol=1e-4)
    assert reply.usage.prompt_tokens == mask.sum()


def test_the_cross_encoder_ranks():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    logits, _ = reference(transformers.AutoModelForSequenceClassification, name, [query] * 4, TEXTS)
    with served(load(name), name) as server:
        body = {"query": query, "documents": TEXTS}
        results = server.client.post("/rerank", body=body, cast_to=object)["results"]
    ranked, order = logits[:, 0].sort(descending=True)  # its checkpoint asks for no sigmoid
    assert [each["index"] for each in results] == order.tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(ranked.tolist(), abs=1e-3)


def test_distilbert_classifies():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    logits, _ = reference(transformers.AutoModelForSequenceClassification, name, TEXTS)
    llm = load(name)
    assert llm.labels == ["NEGATIVE", "POSITIVE"]
    results = llm.classify(TEXTS, use_activation=False)
    np.testing.assert_allclose([each.outputs.probs for each in results], logits, atol=1e-3)
    with served(llm, name) as server:
        data = server.fetch("/classify", {"input": TEXTS})[1]["data"]
    np.testing.assert_allclose([each["probs"] for each in data], logits.softmax(1), atol=1e-4)
    assert data[1]["label"] == "NEGATIVE"


@pytest.mark.nightly
def test_smolvlm_sees():
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colour is this picture? Answer in one word."
    one_tile = {"size": {"longest_edge": 512}}  # each tile takes a CPU seconds
    blue = Image.new("RGB", (64, 48), "blue")
    llm = load(name, max_model_len=256, kv_cache_memory_bytes=2**26, mm_processor_kwargs=one_tile)
    content = [{"type": "image_pil", "image_pil": blue}, {"type": "text", "text": question}]
    (first,) = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=2))
    with served(llm, name, mm_processor_kwargs=one_tile) as server:
        reply = server.chat(
            parts(blue, question), temperature=0, max_tokens=2, logprobs=True, return_token_ids=True
        )
    (choice,) = reply.choices
    assert first.outputs[0].token_ids == choice.token_ids
    assert "blue" in choice.message.content.lower()
    assert reply.usage.prompt_tokens_details.cached_tokens >= 64  # the same pixels, however they came

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    template = json.loads(Path(transformers.utils.cached_file(name, "chat_template.json")).read_text())
    tiler = transformers.Idefics3ImageProcessorPil.from_pretrained(name, **one_tile)
    processor = transformers.Idefics3Processor(tiler, tokenizer, image_seq_len=64, **template)
    messages = [{"role": "user", "content": [{"type": "image"}, content[1]]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[blue], return_tensors="pt")
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    made = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    logprobs, token_ids = torch.cat(made.logits).log_softmax(1).max(1)
    assert choice.token_ids == token_ids.tolist()
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs.tolist(), abs=2e-3)


@pytest.mark.nightly
def test_whisper_hears():
    soundfile, name = pytest.importorskip("soundfile"), "openai/whisper-tiny"
    english, spanish = (Path(__file__).with_name("speech") / f"{each}.ogg" for each in ("english", "spanish"))
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def wanted(path, **options):
        features = processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
        return processor.decode(model.generate(**features, **options)[0], skip_special_tokens=True).strip()

    speech, long = soundfile.read(english)[0], io.BytesIO()
    soundfile.write(long, np.concatenate([speech, np.zeros(24 * 16_000), speech]), 16_000, format="FLAC")
    with served(load(name, kv_cache_memory_bytes=2**27), name) as server:
        audio = server.client.audio
        heard = audio.transcriptions.create(model="tiny", file=english).text
        prompted = audio.translations.create(model="tiny", file=spanish, prompt="Greetings.").text
        timed = audio.transcriptions.create(
            model="tiny", file=long.getvalue(), response_format="verbose_json"
        )
    assert heard == wanted(english, language="en", task="transcribe")
    assert "would like to go" in heard
    assert prompted == wanted(
        spanish, language="es", task="translate", prompt_ids=processor.get_prompt_ids("Greetings.", "pt")
    )
    assert (timed.language, timed.text.count("would like to go")) == ("en", 2)
    assert timed.segments[0].end < 10 < 25 < timed.segments[-1].start
