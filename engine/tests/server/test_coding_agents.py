"""Real coding agents each edit a file, against a scripted model. docs/agents.md gives the same settings.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    PACELINE_TEST_AGENTS=/tmp/agents/node_modules/.bin pytest engine/tests/server/test_coding_agents.py

Each test runs this file as a program, in a network namespace that has only loopback, with the server inside.
The agent gets a scratch home folder and none of our environment.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from scripted import AGENT_TEMPLATE, ScriptedEngine, threaded_server, tool_call
from tokenizers import Tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.nightly]

KEY, TASK, LAST_WORDS = "test-key", "Fix the typo in note.txt", "The typo is fixed."
BEFORE, AFTER = "helo world\n", "hello world\n"
REST = "".join(f"line {number} of an ordinary file\n" for number in range(400))
CONTEXT, MAX_OUTPUT = 40960, 4096  # as in docs/agents.md
# A real vocabulary, so that the agent sees its context fill as it would with a real model.
TOKENIZER, EOS_TOKEN = "ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"

CODEX_CONFIG = """
model = "tiny"
model_provider = "paceline"
model_context_window = {context}
check_for_update_on_startup = false

[model_providers.paceline]
name = "paceline"
base_url = "{url}/v1"
env_key = "PACELINE_API_KEY"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false
"""


def codex(url, home, note):
    """Return the agent's arguments, its environment, and the calls that the model makes in turn."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url, context=CONTEXT))
    patch = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
    calls = [
        tool_call("exec_command", {"cmd": "cat note.txt"}),
        tool_call("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}END"}),
    ]
    arguments = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    return arguments, {"PACELINE_API_KEY": KEY}, calls


def claude(url, home, note):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "tiny",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "tiny" for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(MAX_OUTPUT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    # In the order, and with the default, in which the agent sends the arguments back.
    edit = {"replace_all": False, "file_path": str(note), "old_string": "helo", "new_string": "hello"}
    calls = [tool_call("Read", {"file_path": str(note)}), tool_call("Edit", edit)]
    return ["--print", "--permission-mode", "acceptEdits", TASK], environment, calls


AGENTS = {"codex": codex, "claude": claude}


def edit_a_file(program, scratch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    model, home, project = (scratch / name for name in ("model", "home", "project"))
    for folder in (model, home, project):
        folder.mkdir()
    note = project / "note.txt"
    note.write_text(BEFORE + REST)
    tokenizer = Tokenizer.from_file(shutil.copy(scratch / "tokenizer.json", model))
    eos = tokenizer.token_to_id(EOS_TOKEN)
    config = {"eos_token": EOS_TOKEN, "chat_template": AGENT_TEMPLATE.replace("</s>", EOS_TOKEN)}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    loop = ScriptedEngine(context=CONTEXT, vocab=tokenizer.get_vocab_size())
    prompts, scripts = [], {}

    def script(request):
        if request.id not in scripts:
            prompts.append(prompt := tokenizer.decode(request.prompt, skip_special_tokens=False))
            # The model takes its next step only once its last reply has come back, reasoning and all.
            reply = next((each for each in replies if each not in prompt), LAST_WORDS)
            if len(prompts) > 5:  # it is going round in circles
                reply = LAST_WORDS
            scripts[request.id] = [*tokenizer.encode(reply, add_special_tokens=False).ids, eos]
        return scripts[request.id]

    loop.script = script
    with threaded_server(loop, model, api_key=[KEY]) as url:
        arguments, environment, calls = AGENTS[program.name](url, home, note)
        replies = [f"<think>Step {step}.</think>Working.{call}" for step, call in enumerate(calls)]
        environment |= {"HOME": str(home), "PATH": os.environ["PATH"]}
        result = subprocess.run(
            [program, *arguments],
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=60,
            check=True,
        )
    assert note.read_text() == AFTER + REST, prompts[-1][-3000:]
    assert LAST_WORDS in result.stdout
    first, second, third = prompts
    assert BEFORE.strip() in second.removeprefix(first)
    assert second.startswith(first) and third.startswith(second), "a turn would miss the prefix cache"


@pytest.mark.skipif("PACELINE_TEST_AGENTS" not in os.environ, reason="PACELINE_TEST_AGENTS is not set")
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_edits_a_file(agent, tmp_path):
    program = Path(os.environ["PACELINE_TEST_AGENTS"], agent)
    shutil.copy(hf_hub_download(TOKENIZER, "tokenizer.json"), tmp_path)
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*isolated, sys.executable, __file__, program, tmp_path], env=environment, check=True)


if __name__ == "__main__":
    edit_a_file(*map(Path, sys.argv[1:]))
