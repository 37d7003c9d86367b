"""Chat templates, against transformers."""

import json

import pytest
from scripted import write_tokenizer
from transformers import AutoTokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

CONVERSATION = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "aside", "content": "Not shown."},
    {"role": "user", "content": "ž猫🙂 and\n  more "},
    {"role": "assistant", "content": "Well, "},
]
TOOLS = [
    {"type": "function", "function": {"name": "é<f>", "description": "d", "parameters": {"b": 1, "a": 2}}}
]


def assets(model, **options):
    return Assets(EngineConfig(model=str(model)), FrontendConfig(**options))


@pytest.mark.parametrize("trim", ["", " | trim"])
@pytest.mark.parametrize("continued", [False, True])
def test_templates_render_as_in_transformers(tmp_path, trim, continued):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ tools | tojson }}{{ tools | tojson(indent=1) }}{{ mood }}"
        "{{ strftime_now('%%') }}\n"
        "{% for m in messages %}\n  {% if m.role == 'aside' %}{% continue %}{% endif %}\n"
        "{% generation %}{{ m.content" + trim + " }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    )
    options = {"tools": TOOLS, "continue_final_message": continued, "add_generation_prompt": not continued}
    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(CONVERSATION, tokenize=False, mood="calm", **options)
    template = assets(tmp_path, default_chat_template_kwargs={"mood": "loud"}).template
    assert template.render(CONVERSATION, chat_template_kwargs={"mood": "calm"}, **options) == expected


@pytest.mark.parametrize(("known", "role"), [("", "system"), ("{# 'developer' #}", "developer")])
def test_a_developer_is_the_system_unless_the_template_knows_better(scripted_folder, known, role):
    template = assets(scripted_folder, chat_template=known + "{{ messages[0].role }}").template
    assert template.render([{"role": "developer", "content": "Be brief."}]) == role


def test_a_template_that_raises_refuses_the_request(scripted_folder):
    template = assets(scripted_folder, chat_template="{{ raise_exception('roles must alternate') }}").template
    with pytest.raises(RequestError, match="roles must alternate"):
        template.render(CONVERSATION)
    with pytest.raises(RequestError, match="the text of a Jinja template"):
        template.render(CONVERSATION, chat_template="templates/mine.jinja")


def test_bad_files_are_named(tmp_path):
    write_tokenizer(tmp_path)
    for template, cause in [("{% if", "not valid Jinja"), ("missing.jinja", "missing.jinja cannot be read")]:
        with pytest.raises(ConfigError, match=cause):
            assets(tmp_path, chat_template=template)
    for content, cause in [("{", "generation_config.json"), (json.dumps({"top_p": 2}), "top_p")]:
        (tmp_path / "generation_config.json").write_text(content)
        with pytest.raises(ConfigError, match=cause):
            assets(tmp_path)


AS_JSON = "{{ messages[0].content | tojson }}"
ONLY_PARTS = "{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content_format", "template", "prompt"),
    [
        ("openai", AS_JSON, '[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]'),
        ("string", AS_JSON, r'"a\nb"'),
        ("auto", AS_JSON, r'"a\nb"'),
        ("auto", ONLY_PARTS, "<a><b>"),
    ],
    ids=["openai", "string", "auto for strings", "auto for parts"],
)
def test_the_content_format(start_server, content_format, template, prompt):
    server = start_server({"template": template}, chat_template_content_format=content_format)
    server.chat([{"type": "text", "text": text} for text in "ab"], max_tokens=1)
    assert server.tokenizer.decode(server.loop.added[0].prompt) == prompt
