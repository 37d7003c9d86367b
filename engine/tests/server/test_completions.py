import json
import socket

import openai
import pytest
from scripted import BOS, EOS, OTHER_EOS, wait_until, write_tokenizer
from tokenizers import normalizers
from transformers import AutoTokenizer

import paceline
from paceline.frontend.tokenizer import Tokenizer
from paceline.server.openai.text_offsets import prompt_offsets


def joined(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks if chunk.choices)


def test_text_usage_and_token_ids(server):
    server.say("hello")
    reply = server.complete([9, 10, 11], max_tokens=5, return_token_ids=True)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason, reply.model) == ("hello", "length", "tiny")
    assert (choice.prompt_token_ids, choice.token_ids) == ([9, 10, 11], server.loop.script)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 5, 8)
    openai.types.Completion.model_validate(reply.model_dump())


def test_each_token_is_sent_before_the_next_is_made(server):
    server.say('a"\n\0é')
    server.loop.stall_after = 1
    options = {"include_usage": True}
    stream = server.client.completions.create(
        model="tiny", prompt=[9] * 20, max_tokens=6, stream=True, stream_options=options
    )
    for text in ["a", '"', "\n", "\0", "", "é"]:
        assert next(stream).choices[0].text == text
        server.loop.stall_after += 1
    (last,) = stream
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


@pytest.mark.parametrize(("max_tokens", "text", "reason"), [(10, "one ", "stop"), (2, "one EN", "length")])
@pytest.mark.parametrize("per_step", [1, 4])
def test_stop_string_across_tokens(server, max_tokens, text, reason, per_step):
    server.loop.script = [server.tokenizer.token_to_id(token) for token in ["one", "ĠEN", "D", "ing"]]
    server.loop.per_step = per_step
    choice = server.complete(stop=["END"], max_tokens=max_tokens).choices[0]
    chunks = server.stream(stop="END", max_tokens=max_tokens)
    assert (choice.text, choice.finish_reason) == (text, reason)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == (text, reason)


def test_stop_string_aborts_the_request_and_can_be_kept(server):
    server.say("ab.cd")
    server.loop.stall_after = 4
    choice = server.complete(stop=".", max_tokens=100, include_stop_str_in_output=True).choices[0]
    assert (choice.text, choice.stop_reason) == ("ab.", ".")
    wait_until(lambda: not server.loop.open)


def test_character_across_tokens(server):
    server.say("ž猫🙂")
    server.loop.step_seconds = 0.002
    assert joined(server.stream(max_tokens=9)) == "ž猫🙂"
    assert joined(server.stream(max_tokens=7)) == server.complete(max_tokens=7).choices[0].text == "ž猫\ufffd"


def test_one_bos_in_chat_and_completion(server, scripted_folder):
    reference = AutoTokenizer.from_pretrained(scripted_folder)
    messages = [{"role": "user", "content": "hi"}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = server.chat("hi", max_tokens=1, return_token_ids=True)
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (expected, len(expected))
    server.complete("hi")
    assert [request.prompt.count(BOS) for request in server.loop.added] == [1, 1]


@pytest.mark.parametrize("eos", [EOS, OTHER_EOS])
def test_several_eos_ids(server, eos):
    server.say("ab")
    server.loop.script.append(eos)
    reply = server.complete(max_tokens=10, skip_special_tokens=False)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("ab", "stop")
    assert reply.usage.completion_tokens == 3
    reply = server.complete(max_tokens=10, ignore_eos=True)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("abababa", "length")
    shown = server.complete(max_tokens=3, ignore_eos=True, skip_special_tokens=False)
    assert shown.choices[0].text == "ab" + server.tokenizer.id_to_token(eos)


def test_stop_token_ids_and_ids_past_the_tokenizer(server):
    server.loop.script = [511, 72, 73]
    choice = server.complete([511], stop_token_ids=[73], ignore_eos=True).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("a", "stop", 73)


@pytest.mark.parametrize("stop", [None, "b"])
def test_a_step_that_runs_past_the_end(server, stop):
    server.loop.script = [72, 73 if stop else EOS, 74, 75, 76]
    one_by_one = server.complete(max_tokens=4, stop=stop, logprobs=1)
    server.loop.per_step = 5
    at_once = server.complete(max_tokens=4, stop=stop, logprobs=1)
    assert (at_once.choices, at_once.usage) == (one_by_one.choices, one_by_one.usage)
    assert (at_once.choices[0].finish_reason, at_once.usage.completion_tokens) == ("stop", 2)
    assert server.complete(max_tokens=4, ignore_eos=True).usage.completion_tokens == 4


def test_lists_of_prompts_and_choices(server):
    reply = server.complete([[9], [10, 11]], n=2, max_tokens=3, return_token_ids=True)
    assert [(c.index, c.prompt_token_ids) for c in reply.choices] == list(
        enumerate([[9]] * 2 + [[10, 11]] * 2)
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    texts = [""] * 4
    for chunk in server.stream(["a", "b"], n=2, max_tokens=3, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["aabc", "aabc", "babc", "babc"]


def test_sampling_settings_reach_the_engine(server):
    server.complete(temperature=0.5, top_p=0.9, top_k=7, min_p=0.1, seed=-3, n=2, priority=2, cache_salt="s")
    server.complete(temperature=0.5, seed=-3, top_k=-1)
    server.complete(temperature=1e-7)
    first, second, again, greedy = (request.sampling for request in server.loop.added)
    assert (first.temperature, first.top_p, first.top_k, first.min_p) == (0.5, 0.9, 7, 0.1)
    assert (server.loop.added[0].priority, server.loop.added[0].cache_salt) == (2, "s")
    assert second.seed != first.seed == again.seed
    assert (again.top_k, greedy.temperature) == (0, 0)


def test_defaults_come_from_the_generation_config(start_server):
    server = start_server({"generation": {"temperature": 0.6, "top_k": 20, "max_new_tokens": 3}})
    assert server.chat().usage.completion_tokens == 3
    assert server.chat("x" * 120, top_k=5).usage.completion_tokens == 2
    assert [(r.sampling.temperature, r.sampling.top_k) for r in server.loop.added] == [(0.6, 20), (0.6, 5)]
    assert server.chat(max_tokens=5).usage.completion_tokens == 5


def test_penalties_come_from_the_generation_config(start_server):
    server = start_server(override_generation_config={"presence_penalty": 1.5, "frequency_penalty": 0.5})
    server.chat(max_tokens=1)
    server.chat(max_tokens=1, presence_penalty=1.5, frequency_penalty=0.5)
    server.chat(max_tokens=1, presence_penalty=0, frequency_penalty=0)
    by_default, asked, without = (each.logits_processors for each in server.loop.added)
    assert by_default == asked != without


def test_no_part_of_an_assistants_message_is_lost(server):
    def prompt(**fields):
        messages = [{"role": "assistant", "content": None, **fields}, {"role": "user", "content": "hi"}]
        return server.fetch("/tokenize", {"messages": messages})[:2]

    assert prompt(refusal="no", function_call=None) == prompt(content="no")
    assert prompt(function_call={"name": "f", "arguments": "{}"})[0] == 400


def test_half_an_emoji_is_named(server):
    status, reply, _ = server.fetch("/tokenize", rb'{"prompt": "a\ud83d"}')
    assert status == 400 and "surrogate" in str(reply)


def test_the_operators_max_new_tokens_is_a_ceiling(start_server):
    server = start_server(override_generation_config={"max_new_tokens": 3})
    replies = [server.chat(), server.chat(max_tokens=2), server.chat(max_tokens=500), server.complete()]
    assert [reply.usage.completion_tokens for reply in replies] == [3, 2, 3, 3]


def test_values_are_read_as_vllm_reads_them(server):
    assert server.complete(max_tokens=None, stream_options={}).usage.completion_tokens == 16
    loose = server.complete(["12"], max_tokens=2.0, top_k="5", echo=1, logprobs=True, stop="null").choices[0]
    assert (loose.text, server.loop.added[-1].sampling.top_k) == ("12ab", 5)
    assert loose.logprobs.top_logprobs[-1] == {"b": -73 / 512}
    for _ in range(2):
        server.complete(seed=-1)
    assert server.loop.added[-1].sampling.seed != server.loop.added[-2].sampling.seed
    assert server.chat(max_tokens=1).choices[0].message.reasoning is None


def test_logits_processors_travel_once_for_all_of_a_requests_sequences(server):
    server.complete(["a", "b"], n=2, max_tokens=1, allowed_token_ids=[72])
    first, *others = (request.logits_processors for request in server.loop.added)
    assert (first.allowed_token_ids, [logits_processors is first for logits_processors in others]) == (
        [72],
        [True] * 3,
    )


def test_offsets_point_into_an_echo_with_special_tokens(server):
    choice = server.complete("x<end>y", echo=True, logprobs=0, max_tokens=2).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("x<end>yab", [0, 0, 1, 6, 7, 8])
    choice = server.complete([BOS, 72], echo=True, logprobs=0, max_tokens=1).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("<s>aa", [0, 3, 4])


@pytest.mark.parametrize("per_step", [1, 3])
@pytest.mark.parametrize("echo", [False, True])
def test_streamed_logprobs_join_to_the_unstreamed(server, per_step, echo):
    server.say("aé!b")
    server.loop.per_step, server.loop.step_seconds = per_step, 0.002
    fields = {"max_tokens": 5, "logprobs": 2, "echo": echo}
    whole = server.complete("x", **fields).choices[0].logprobs.model_dump()
    parts = [chunk.choices[0].logprobs.model_dump() for chunk in server.stream("x", **fields)]
    assert {name: [entry for part in parts for entry in part[name]] for name in whole} == whole
    assert whole["tokens"] == ["<s>", "x"] * echo + ["a", "bytes:\\xc3", "bytes:\\xa9", "!", "b"]
    assert whole["text_offset"][-5:] == [echo + at for at in (0, 1, 2, 2, 3)]
    assert whole["top_logprobs"][-1] == {"b": -73 / 512, "c": -73 / 512 - 1}


def test_chat_streams_join_to_the_unstreamed(server):
    server.say("hé there")
    server.loop.step_seconds = 0.002
    for fields in ({}, {"logprobs": True, "top_logprobs": 2}):
        whole = server.chat(max_completion_tokens=9, **fields)
        chunks = server.stream_chat(max_tokens=9, **fields)
        openai.types.chat.ChatCompletion.model_validate(whole.model_dump())
        for chunk in chunks:
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.model_dump())
        parts = [chunk.choices[0] for chunk in chunks]
        assert "".join(part.delta.content for part in parts) == whole.choices[0].message.content == "hé there"
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    entries = whole.choices[0].logprobs.content
    assert [entry for part in parts for entry in part.logprobs.content] == entries
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "hé there"


def test_the_client_puts_several_streamed_choices_together(server):
    server.say("abc")
    asked = dict(model="tiny", messages=[{"role": "user", "content": "hi"}], n=3, max_tokens=3, logprobs=True)
    with server.client.chat.completions.stream(**asked) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [(each.index, each.message.role, each.message.content) for each in choices] == [
        (index, "assistant", "abc") for index in range(3)
    ]
    assert [[entry.token for entry in each.logprobs.content] for each in choices] == [["a", "b", "c"]] * 3


@pytest.mark.parametrize("content", ["So ", [{"type": "text", "text": "So "}]])
def test_chat_echoes_the_message_that_it_continues(server, content):
    server.say("ab")
    body = {"messages": [{"role": "assistant", "content": content}], "echo": True, "max_tokens": 2}
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    assert server.fetch("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == "So ab"


def test_scoring_without_generating(server):
    plain = server.complete("abcd", echo=True, max_tokens=0)
    assert (plain.choices[0].text, plain.usage.completion_tokens) == ("abcd", 0)
    scored = server.complete("abcd", echo=True, max_tokens=0, logprobs=1, return_tokens_as_token_ids=True)
    assert scored.choices[0].logprobs.token_logprobs == [None, *(-id / 512 for id in range(72, 76))]
    assert scored.choices[0].logprobs.tokens[1] == "token_id:72"
    assert joined(server.stream("abcd", echo=True, max_tokens=0)) == "abcd"
    tables = server.complete("a", prompt_logprobs=1).choices[0].prompt_logprobs
    assert tables == [None, {"72": {"logprob": -72 / 512, "rank": 1, "decoded_token": "a"}}]


def test_edge_of_the_context(server):
    for prompt, wanted in [(120, 8), (127, 1)]:
        assert server.complete([9] * prompt, max_tokens=wanted).usage.total_tokens == 128
    for prompt, wanted in [(120, 9), (128, 1)]:
        for send in (server.complete, server.stream):
            with pytest.raises(
                openai.BadRequestError, match=f"128 tokens.*{prompt} in the prompt and {wanted}"
            ):
                send([9] * prompt, max_tokens=wanted)
    usage = server.chat("x" * 114).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (120, 8)
    server.complete(list(range(200)), max_tokens=8, truncate_prompt_tokens=-1)
    server.complete(list(range(200)), truncate_prompt_tokens=2)
    assert [request.prompt for request in server.loop.added[-2:]] == [list(range(80, 200)), [198, 199]]
    for prompt, wanted, kept in [(30, 125, 30), (200, 125, 64), (100, 4096, 100)]:
        usage = server.complete([9] * prompt, max_tokens=wanted, truncate_prompt_tokens=-1).usage
        assert (usage.prompt_tokens, usage.total_tokens) == (kept, 128)


BAD_COMPLETIONS = [
    ("prompt", ["", [""], [], [[]], [512], [-1], [2**70], [1, "a"], [1.5], 3, None, "x" * 100_000]),
    ("stop_token_ids", [[512], [-1], [9] * 1025]),
    ("logit_bias", [{"512": 1}, {"-1": 1}, {"a": 1}, dict.fromkeys(range(1025), 1)]),
    ("allowed_token_ids", [[], [512]]),
    ("bad_words", [[" "], ["a"] * 257]),
    ("min_tokens", [-1, 17]),
    ("frequency_penalty", [2.5]),
    ("presence_penalty", [-2.5]),
    ("repetition_penalty", [0]),
    ("structured_outputs", [{}, {"regex": "a", "choice": ["a"]}, {"regex": "a", "whitespace_pattern": " "}]),
    ("response_format", [{"type": "json_schema"}, {"type": "yaml"}]),
    ("temperature", [-1, "hot", 1e300]),
    ("top_p", [0, 1.5]),
    ("top_k", [-2, 0.5]),
    ("min_p", [2]),
    ("n", [0, 1025]),
    ("max_tokens", [-1, 10**6, 2**70]),
    ("seed", [2**63]),
    ("logprobs", [-1, 21]),
    ("prompt_logprobs", [21]),
    ("stop", ["", [""], ["a"] * 65, "a" * 257]),
    ("priority", [2**40]),
    ("cache_salt", [""]),
    ("truncate_prompt_tokens", [0, -2]),
    ("stream_options", [{"include_usage": True}]),
    ("suffix", ["end"]),
    ("best_of", [2]),
    ("thinking_token_budget", [-2, "long"]),
    ("use_beam_search", [True]),
]
BAD_MESSAGES = [
    [],
    [{"content": "no role"}],
    [{"role": "user", "content": 3}],
    [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}],
        }
    ],
]


def test_bad_requests_name_the_field_and_disturb_no_other(start_server):
    server = start_server({"add_bos": False})
    server.loop.stall_after = 1
    stream = server.client.completions.create(model="tiny", prompt="hi", max_tokens=3, stream=True)
    bad = [("completions", name, value) for name, values in BAD_COMPLETIONS for value in values]
    bad += [("chat/completions", "messages", messages) for messages in BAD_MESSAGES]
    bad += [("chat/completions", "top_logprobs", 2), ("chat/completions", "chat_template", "{{ 1 }}")]
    bad += [("chat/completions", "max_completion_tokens", -1), ("responses", "max_output_tokens", -1)]
    bad += [("responses", "include", ["message.output_text.logprobs"]), ("responses", "prompt", {"id": "p"})]
    for route, name, value in bad:
        body = {
            "input" if route == "responses" else "prompt": "hi",
            "messages": [{"role": "user", "content": "hi"}],
        }
        status, reply, _ = server.fetch(f"/v1/{route}", body | {name: value})
        assert (status, reply["error"]["param"]) == (400, name), (name, value)
    for data in (
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"x":' + b"[" * 100_000,
    ):
        assert server.fetch("/v1/completions", data)[0] == 400
    assert len(server.loop.added) == 1
    server.loop.stall_after = None
    assert joined(stream) == "abc"
    assert (
        server.complete([511], max_tokens=1, stop_token_ids=[511], logit_bias={511: 1}).choices[0].text == "a"
    )


@pytest.mark.parametrize("tokens_made", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_a_client_that_disconnects_has_its_request_aborted(server, tokens_made, stream, n):
    server.loop.stall_after = tokens_made
    body = json.dumps({"prompt": "hi", "max_tokens": 100, "stream": stream, "n": n}).encode()
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: [done for _, done in list(server.loop.open.values())] == [tokens_made] * n)
    wait_until(lambda: not server.loop.open)


def test_small_routes(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tiny", 128)]
    assert server.fetch("/health")[0] == 200
    version = server.fetch("/version")[1]
    assert (version["version"], version["kv_cache_tokens"]) == (paceline.__version__, 4096)
    assert server.fetch("/reset_prefix_cache", b"")[0] == 200
    assert server.loop.calls["reset_prefix_cache"] == 1
    assert server.fetch("/start_profile", b"")[0] == 404
    assert server.fetch("/v1/completions")[0] == 405
    with pytest.raises(openai.NotFoundError, match="other"):
        server.client.completions.create(model="other", prompt="hi")


def test_profile(start_server, tmp_path):
    server = start_server(profiler_config={"torch_profiler_dir": str(tmp_path)})
    assert server.fetch("/stop_profile", b"")[0] == 409
    assert server.fetch("/start_profile", b"")[0] == 200
    assert [server.fetch("/stop_profile", b"")[1]["trace"]] == list(map(str, tmp_path.glob("*.trace.json")))


def test_text_offsets_count_the_replacements_of_stray_bytes(server):
    _, tail = server.tokenizer.encode("é", add_special_tokens=False).ids
    a, b = server.tokenizer.encode("ab", add_special_tokens=False).ids
    server.loop.script = ids = [a, tail, tail, b]
    fields = {"echo": True, "logprobs": 0, "max_tokens": 4}
    choice = server.complete(ids, **fields).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("a\ufffd\ufffdb" * 2, list(range(8)))
    chunks = server.stream(ids, **fields)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == list(range(8))


def test_text_offsets_follow_a_prompt_that_the_tokenizer_changes(tmp_path):
    backend = write_tokenizer(tmp_path)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Replace("\x04", "")])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path), "a\x04be\u0301c"
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    assert tokenizer.decode(token_ids) == "<s>abéc"
    assert prompt_offsets(tokenizer, token_ids, text, add_special_tokens=True) == [0, 0, 2, 3, 3, 5]
