import json
import random
from datetime import datetime, timedelta
from itertools import pairwise, takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_workloads import build
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.suite.timed_base import Ramp
from paceline_bench.workloads.arrivals import arrival_times
from paceline_bench.workloads.traces import FORMATS, read_trace


def common_prefix_len(one, other):
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def shared_tokens(one, other):
    return common_prefix_len(one.token_ids.tolist(), other.token_ids.tolist())


def trained_tokenizer(style):
    """Train a BPE tokenizer with BOS: byte-level like GPT-2's, or with no pre-tokenizer like Llama 2's."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeé", k=rng.randint(1, 6))) for _ in range(3000)]
    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([" ".join(words), "Count to 0123456789:,"], trainer)
    if style == "pieces":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def assert_prompts_survive_as_text(vocabulary):
    for length, counting in ((128, False), (128, True), (vocabulary.num_special_tokens + 1, True)):
        for request in build(vocabulary=vocabulary, num_prompts=200, input_len=length, counting=counting):
            assert request.text.strip()
            assert vocabulary.tokenizer.encode(request.text).ids == request.token_ids.tolist()
            assert request.input_len == len(request.token_ids) == length


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_random_prompts_keep_their_length_as_text(style):
    tokenizer = trained_tokenizer(style)
    any_ids = np.random.default_rng(0).integers(1, 600, 127).tolist()
    assert len(tokenizer.encode(tokenizer.decode(any_ids))) != 128
    assert_prompts_survive_as_text(Vocabulary(tokenizer))
    with pytest.raises(BadInput, match="must exceed 1"):
        build(vocabulary=Vocabulary(tokenizer), input_len=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_random_prompts_keep_their_length_with_published_tokenizers(model):
    assert_prompts_survive_as_text(load_vocabulary(model))


def test_lengths_follow_their_distribution_and_not_the_content():
    keys = {
        "input_len": {"lognormal": [4.8, 1.2], "min": 4, "max": 1024},
        "output_len": 100,
        "range_ratio": 0.2,
    }
    one, other = (build(content=seed, token_ids=True, num_prompts=3000, **keys) for seed in (1, 2))
    lengths = [request.input_len for request in one]
    assert lengths == [request.input_len for request in other]
    assert (min(lengths), max(lengths), np.median(lengths)) == (4, 1024, pytest.approx(np.exp(4.8), rel=0.08))
    assert {request.output_len for request in one} == set(range(80, 121))


@pytest.mark.parametrize("dataset", ["shared_prefix", "long_documents"])
def test_prefixes_are_shared_evenly(dataset):
    requests = build(dataset=dataset, num_prompts=12, num_prefixes=3, prefix_len=40, input_len=8)
    assert all(sum(shared_tokens(one, other) >= 40 for other in requests) == 4 for one in requests)
    assert len({request.text for request in requests}) == 12


def test_sharegpt_follows_vllms_rule_and_never_repeats_a_prompt(tmp_path):
    lengths = [(10, 20), (3, 20), (10, 3), (1025, 10), (1000, 1100), (30, 5)]
    chats = [{"conversations": [{"value": " a" * asked}, {"value": " b" * said}]} for asked, said in lengths]
    (path := tmp_path / "chats.json").write_text(
        json.dumps([*chats, {"conversations": [{"value": " a" * 9}]}])
    )
    verbatim = build(dataset="sharegpt", path=path, num_prompts=2, fresh=False)
    assert sorted((each.input_len, each.output_len) for each in verbatim) == [(10, 20), (30, 5)]
    passes = [
        each for seed in (1, 2) for each in build(content=seed, dataset="sharegpt", path=path, num_prompts=6)
    ]
    assert len({each.text for each in passes}) == 12
    assert max(shared_tokens(one, other) for one in passes[:6] for other in passes[6:]) < 3


def test_sonnet_shares_its_prefix_within_a_pass_only(public_data):
    keys = {"dataset": "sonnet", "path": public_data / "sonnet.txt", "input_len": 512, "prefix_len": 200}
    one, other = build(**keys), build(content=2, **keys)
    assert {request.input_len for request in one} == {512}
    assert 200 <= shared_tokens(one[0], one[1]) < 260
    assert shared_tokens(one[0], other[0]) < 3


PROMPT_FILES = {
    "jsonl": '{"prompt": "a, b; c", "output_tokens": 5}\n\n{"prompt": "ž\\nd", "output_tokens": 7}\n',
    "array": '[{"Prompt": "a, b; c", "Output Tokens": "5"}, {"prompt": "ž\\nd", "output_tokens": 7.0}]',
    "csv": 'prompt,output_tokens\n"a, b; c",5\n"ž\nd",7\n',
    "excel": '\ufeffMy prompts;;\r\n;;\r\nOutput Tokens;PROMPT;\r\n5;"a, b; c";\r\n;;\r\n7;"ž\nd";\r\n',
    "chat": json.dumps(
        [
            {
                "prompt": [{"role": "user", "content": text}, {"role": "assistant", "content": "x"}],
                "max_tokens": n,
            }
            for text, n in (("a, b; c", 5), ("ž\nd", 7))
        ]
    ),
    "tabs": 'id\tprompt\toutput_len\n1\ta, b; c\t5\n2\t"ž\nd"\t7',
}


@pytest.mark.parametrize("form", PROMPT_FILES)
def test_prompt_files_as_people_save_them(tmp_path, form):
    (path := tmp_path / "prompts").write_bytes(PROMPT_FILES[form].encode())
    requests = build(dataset="file", path=path, fresh=False)
    assert [(each.text, each.output_len) for each in requests] == [("a, b; c", 5), ("ž\nd", 7)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"prompt\nhello, world\n", "line 2 has more cells than the header"),
        (b"question\nhello\n", "no header with the columns prompt"),
        (b"prompt;output_tokens\nhello;1.000\n", "line 2: output_tokens must be a whole number"),
        (b'prompt,output_tokens\nhello,"1,000"\n', "line 2: output_tokens must be a whole number"),
        (b"prompt;output_tokens\nhello;1,500\n", "line 2: output_tokens must be a whole number"),
        (b"prompt,output_tokens\nhello,\n", "line 2: output_tokens must be a whole number"),
        (b"prompt,output_tokens\nhello,0\n", "a whole number from 1"),
        (b"prompt,output_tokens\nfirst line\nsecond line,5\n", "line 2: output_tokens must be"),
        (b"prompt,output_tokens\nhello,5\nTotal,9\n", "line 3 looks like a row of totals"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "a turn that the assistant can reply to"),
        (b'{"prompt": [1, 2]}', "line 1: prompt must be a list of turns"),
        (b'{"prompt": [{"content": [{"type": "image_url"}]}]}', 'needs endpoint "chat"'),
        (b"prompt\nDear Sir,\n", "line 2 has more cells"),
        (b'{"prompt": "a", "Prompt": "b"}', "line 1: two columns are named prompt"),
        (b'{"prompt": "\\ud83d"}', "line 1: prompt holds half of a Unicode character"),
        (b'prompt\n"never closed\nhello\n', "line 2: unexpected end of data"),
        (b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: prompt must be text"),
        (b'{"prompt": "a"}\n{"prompt": \n', "line 2 is not valid JSON"),
        ("prompt\né\n".encode("utf-16"), "line 1 is not UTF-8"),
        pytest.param(b"prompt\r" + b"hello\r" * 5000 + b"caf\xe9\r", "line 5002 is not UTF-8", id="latin-1"),
        (b"prompt\n", "must have from 1"),
    ],
)
def test_a_doubtful_prompt_file_is_refused_with_its_cause(tmp_path, contents, message):
    (path := tmp_path / "prompts").write_bytes(contents)
    with pytest.raises(BadInput, match=message):
        build(dataset="file", path=path)


@pytest.mark.slow
def test_a_hugging_face_data_set(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"question": "one"}\n{"question": "two"}\n')
    keys = {"name": "json", "path": path, "prompt_column": "question", "num_prompts": 2, "fresh": False}
    assert [request.text for request in build(dataset="huggingface", **keys)] == ["one", "two"]


def test_the_azure_trace(public_data):
    requests = build(
        token_ids=True, dataset="azure", path=public_data / "traces" / "AzureLLMInferenceTrace_conv.csv"
    )
    assert len(requests) == 300
    assert [(each.input_len, each.output_len) for each in requests[:2]] == [(374, 44), (396, 109)]
    assert requests[1].at_s == pytest.approx(50.995169 - 46.68059, abs=1e-5)


def test_the_mooncake_trace_keeps_its_shared_blocks(public_data):
    path = public_data / "traces" / "mooncake_conversation_trace.jsonl"
    rows, requests = (
        list(map(json.loads, path.read_text().splitlines())),
        build(token_ids=True, dataset="mooncake", path=path),
    )
    assert [each.input_len for each in requests] == [row["input_length"] for row in rows]
    assert requests[-1].at_s == pytest.approx(rows[-1]["timestamp"] / 1000)
    by_blocks = sorted(zip(rows, requests, strict=True), key=lambda pair: pair[0]["hash_ids"])
    for (row, one), (next_row, other) in pairwise(by_blocks):
        blocks = common_prefix_len(row["hash_ids"], next_row["hash_ids"])
        assert 0 <= shared_tokens(one, other) - min(512 * blocks, one.input_len, other.input_len) < 3


DATES = [
    "{0:%Y-%m-%d %H:%M:%S.%f}0",
    "{0.year}/{0.month}/{0.day} {0.hour}:{0:%M:%S,%f}",
    "{0:%Y-%m-%dT%X.%f}Z",
    "{0:%d.%m.%Y %X.%f}",
    "{0:%d %b %Y %I:%M:%S.%f %p}",
    "{0:%B %d, %Y %X.%f}",
]


def spelled_time(dataset, ms, date, mark):
    if dataset == "azure":
        return date.format(datetime(2023, 12, 31, 23, 59) + timedelta(milliseconds=ms))
    return f"{ms / 1000:.4f}".replace(".", mark) if dataset == "burstgpt" else ms


@pytest.mark.slow
@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    dataset=st.sampled_from(list(FORMATS)),
    rows=st.lists(
        st.tuples(st.integers(0, 10**8), st.integers(1, 10**5), st.integers(1, 10**5)),
        min_size=1,
        max_size=5,
        unique_by=lambda row: row[0],
    ),
    order=st.permutations(range(4)),
    separator=st.sampled_from(",;\t|"),
    start=st.sampled_from(["", "\ufeff", "\n"]),
    title=st.sampled_from(["", "Trace, décembre\n\n", "sep=;\n"]),
    case=st.sampled_from([str, str.lower, str.upper]),
    date=st.sampled_from(DATES),
    mark=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_a_trace_reads_the_same_however_it_is_saved(
    tmp_path_factory, dataset, rows, order, separator, start, title, case, date, mark, newline
):
    header = [case(name) for name in ("Timestamp", *FORMATS[dataset][:2], "hash_ids")]
    table = [[spelled_time(dataset, ms, date, mark), *lengths, []] for ms, *lengths in rows]
    if dataset == "mooncake":
        lines = [json.dumps({header[n]: row[n] for n in order}) for row in table]
    else:
        quoted = [[f'"{cell}"' if separator in str(cell) else str(cell) for cell in row] for row in table]
        lines = [title, *(separator.join(row[n] for n in order) for row in [header, *quoted])]
    (path := tmp_path_factory.getbasetemp() / "trace ž").write_bytes((start + newline.join(lines)).encode())
    for count in (None, 1, len(rows)):
        found, expected = read_trace(path, dataset, count), sorted(rows)[:count]
        assert [each[1:3] for each in found] == [row[1:] for row in expected]
        gaps = [(row[0] - expected[0][0]) / 1000 for row in expected]
        assert [each.at_s - found[0].at_s for each in found] == pytest.approx(gaps, abs=1e-5)


def test_the_earliest_rows_are_found_in_a_long_trace_that_is_sorted_newest_first(tmp_path):
    rows = "".join(f"{second},{second},1\n" for second in range(1500, 0, -1))
    (path := tmp_path / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n" + rows)
    assert [each.input_len for each in read_trace(path, "burstgpt", 2)] == [1, 2]


@pytest.mark.parametrize("time", ["1.500", "1,500", "1,70016E+12", "-1", "9" * 400])
def test_a_doubtful_number_of_seconds_is_refused(tmp_path, time):
    (path := tmp_path / "trace.csv").write_text(f"Timestamp;Request tokens;Response tokens\n{time};1;1\n")
    with pytest.raises(BadInput, match="line 2: timestamp must be a number"):
        read_trace(path, "burstgpt", None)


@pytest.mark.parametrize(("blocks", "block_len"), [(64, 512), (2, 16)])
def test_a_trace_with_other_blocks_is_refused(tmp_path, blocks, block_len):
    row = {"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [*range(blocks)]}
    (path := tmp_path / "trace.jsonl").write_text(json.dumps(row))
    with pytest.raises(BadInput, match=f"line 1: {blocks} hash_ids for 1024 tokens are not blocks of"):
        build(dataset="mooncake", path=path, block_len=block_len)


@pytest.mark.parametrize(
    "time",
    ["01/02/2024 10:00:00", "2024/13/01 10:00:00", "2024-02-30 10:00:00", "2024-02-01 10:00", "15:46.7"],
)
def test_a_doubtful_time_is_refused(tmp_path, time):
    (path := tmp_path / "trace.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{time},1,1\n")
    with pytest.raises(BadInput, match="line 2: timestamp must be a time such as"):
        read_trace(path, "azure", None)


@pytest.mark.parametrize("zone", ["+02:00", " +0200", " UTC+02:00", " GMT+2", " gmt +0200"])
def test_a_zone_is_read_as_it_is_written(tmp_path, zone):
    rows = f"2023-03-26 00:59:59 UTC,1,1\n2023-03-26 03:00:00{zone},1,1\n"
    (path := tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    first, second = read_trace(path, "azure", None)
    assert second.at_s - first.at_s == 1


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (np.inf, 0)])
def test_arrivals_have_their_rate_and_burstiness(burstiness, variation):
    times = arrival_times(20_000, 50, np.random.default_rng(0), burstiness)
    assert times[-1] == pytest.approx(400)
    assert np.diff(times).std() * 50 == pytest.approx(variation, abs=0.06)


@pytest.mark.parametrize(("shape", "middle"), [("linear", 50.5), ("exponential", 10)])
def test_a_ramp(shape, middle):
    times = arrival_times(
        101, np.inf, np.random.default_rng(0), np.inf, Ramp(start_qps=1, end_qps=100, shape=shape)
    )
    assert 1 / np.diff(times, prepend=0)[[0, 50, 100]] == pytest.approx([1, middle, 100])


def test_a_mooncake_trace_may_be_saved_as_csv(tmp_path):
    (path := tmp_path / "trace.csv").write_text(
        'timestamp,input_length,output_length,hash_ids\n0,10,5,[]\n1500,600,5,"[1, 2]"\n'
    )
    found = read_trace(path, "mooncake", None)
    assert [(each.at_s, each.hash_ids) for each in found] == [(0, []), (1.5, [1, 2])]
