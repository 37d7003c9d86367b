"""What a server receives from a user's prompt file."""

import json

import pytest
from made_workloads import build
from wire_server import ending, token

from paceline_bench.checkpoints.locate import load_vocabulary

CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_LOOP = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Is it cold?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "-3", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "And tomorrow?"},
]


@pytest.fixture
def read(tmp_path):
    def requests(text, endpoint="completions", dataset="file", fresh=False, **keys):
        (path := tmp_path / "prompts").write_text(text, encoding="utf-8")
        return build(endpoint, dataset=dataset, path=path, fresh=fresh, **keys)

    return requests


CSV_FILES = {
    "leading spaces": ("id,prompt\n1,    return x\n2, b \n", ["    return x", " b "]),
    "leading spaces in one column": ("prompt\n  a\n", ["  a"]),
    "a space after each comma": ('id, prompt\n1, a\n2, "  b, c"\n', ["a", "  b, c"]),
    "leading spaces in a padded file": ("prompt, max_tokens\n  a, 5\n", ["  a"]),
    "a title that names a column": ("Prompt\nid;prompt\n1;a\n2;b\n", ["a", "b"]),
    "a padded title that names a column": ("Prompt,,\nprompt,max_tokens,\na,5,\n", ["a"]),
    "a title that names the only column": ("Prompt\n\nprompt\na\n", ["a"]),
    "prompts that resemble the header": ("prompt\nPrompt?\na\nPROMPT\n", ["Prompt?", "a", "PROMPT"]),
    "a table inside a prompt": ('prompt\n"Sort:\nid;prompt\n1;a"\n', ["Sort:\nid;prompt\n1;a"]),
    "joined files": ("prompt\na\n\ufeffprompt\nb\n", ["a", "b"]),
    "joined tables": ("id,prompt\n1,a\nID,Prompt\n2,b\n", ["a", "b"]),
    "a total": ("prompt,max_tokens\na,5\nb,7\nTotal,12\n", ["a", "b"]),
    "a total and an average": ('prompt,max_tokens\na,500\nb,700\n,\nTOTAL:,"1,200"\nMean,600\n', ["a", "b"]),
    "a total in another column": ("id,prompt,max_tokens\n1,a,5\n2,b,7\nTotal,,12\n", ["a", "b"]),
    "a count of rows": ("id,prompt\n1,a\n2,b\nTotal,2\n", ["a", "b"]),
    "a formula": ("prompt,max_tokens\na,5\nSum,=SUM(B2:B2)\n", ["a"]),
    "subtotals": ("prompt,max_tokens\na,5\nSubtotal,5\nb,7\nSubtotal,7\nc,4\nTotal,16\n", ["a", "b", "c"]),
    "Total as a prompt": ("prompt,max_tokens\na,5\nTotal,9\nb,7\n", ["a", "Total", "b"]),
    "Total as a numbered prompt": ("id,prompt\n1,a\n2,b\n3,Total\n", ["a", "b", "Total"]),
    "a total before its label": ("max_tokens,prompt\n5,a\n7,b\n12,Total\n", ["a", "b"]),
    "Total as a prompt in one column": ("prompt\na\nTotal\n", ["a", "Total"]),
}


@pytest.mark.parametrize("form", CSV_FILES)
def test_a_csv_file_gives_its_prompts_as_written(read, form):
    text, prompts = CSV_FILES[form]
    assert [request.text for request in read(text)] == prompts


@pytest.mark.parametrize(
    ("delimiter", "number"), [(",", '"1,500"'), (";", "1.500"), (";", "1\xa0500"), (",", "1'500")]
)
def test_thousands_are_read_where_they_are_not_in_doubt(read, delimiter, number):
    (request,) = read(f"prompt{delimiter}max_tokens\na{delimiter}{number}\n")
    assert request.output_len == 1500


def test_a_conversation_reaches_the_chat_route_whole(wire, run_rows, tmp_path):
    async def counts_a_long_template(asked):
        asked.send(token(), *ending(1, inputs=2000))

    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": TOOL_LOOP, "tools": TOOLS}))
    workload = {"dataset": "file", "path": str(path), "output_len": 1, "fresh": False}
    server = wire(counts_a_long_template)
    (row,) = run_rows({"a": server}, {"endpoint": "chat", "workload": workload})
    assert server.timed[-1].body["messages"] == TOOL_LOOP and server.timed[-1].body["tools"] == TOOLS
    assert row.valid and row.metrics["total_input_tokens"] == 2000


def test_a_conversation_reaches_the_completions_route_whole(read):
    (request,) = read(json.dumps({"prompt": TOOL_LOOP, "tools": TOOLS}))
    texts = ["Be brief.", "Is it cold?", json.dumps(CALL["function"]), "-3", "Yes.", "And tomorrow?"]
    assert request.text == "\n\n".join([json.dumps(TOOLS), *texts])
    assert request.input_len == len(load_vocabulary("random:tiny").tokenizer.encode(request.text))


@pytest.mark.parametrize(
    ("turns", "roles"),
    [
        (["a", "b", "c"], ["user", "assistant", "user"]),
        (["a", "b"], ["system", "user"]),
        (
            [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)],
            ["user", "assistant", "user"],
        ),
    ],
    ids=["strings", "two strings", "ShareGPT's form, which ends in the reply"],
)
def test_other_forms_of_conversation_become_messages(read, turns, roles):
    (request,) = read(json.dumps({"prompt": turns}), "chat")
    expected = [{"role": role, "content": text} for role, text in zip(roles, "abc", strict=False)]
    assert request.messages == expected


def test_a_repeated_conversation_begins_with_other_words(read):
    first, second = read(json.dumps({"prompt": TOOL_LOOP}), "chat", fresh=True, num_prompts=2)
    assert first.messages[0] != second.messages[0] and first.messages[0]["content"].endswith("\nBe brief.")
    assert first.messages[1:] == second.messages[1:] == TOOL_LOOP[1:]


def test_sharegpt_reads_past_turns_with_no_text(read):
    silent = [{"role": "user", "content": " a" * 9}, {"role": "assistant", "content": None}]
    chats = [{"conversations": silent}, {"conversations": [" b" * 5, " c" * 6]}]
    (request,) = read(json.dumps(chats), dataset="sharegpt", num_prompts=1)
    assert (request.text, request.output_len) == (" b" * 5, 6)


def test_joined_files_of_json_lines_may_each_have_a_byte_order_mark(read):
    assert [each.text for each in read('\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n')] == ["a", "b"]


def test_an_indented_object_is_refused_with_the_forms_that_are_read(read):
    with pytest.raises(ValueError, match="line 1: write each object on one line, or put them all in one"):
        read(json.dumps({"prompts": ["a"]}, indent=2))
