"""The built-in formats under vLLM's parser names, and those that plugins add.

Several formats with one name are the spellings of one family.
"""

from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points

from paceline.config import ConfigError
from paceline.frontend.chat.formats.arguments.literal import LiteralArguments
from paceline.frontend.chat.formats.arguments.nested import NestedArguments
from paceline.frontend.chat.formats.arguments.tagged import TaggedArguments
from paceline.frontend.chat.formats.calls import CallIds, JsonCall, NamedCall, NumberedIds
from paceline.frontend.chat.formats.reply import ReasoningFormat
from paceline.frontend.chat.formats.tools import ToolFormat
from paceline.weights.entry_points import load_plugin

PLUGIN_GROUP = "paceline.chat_formats"

_MISTRAL_IDS = CallIds(prefix="", length=9)  # its templates accept only nine letters and digits
_MINIMAX_TAG = "]<]minimax[>["
_QWEN_XML = NamedCall(
    after_name=">\n",
    arguments=TaggedArguments(
        key_start="<parameter=", key_end=">", padding="\n", value_end="</parameter>", end="</function>"
    ),
)
_DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    start="<｜tool▁calls▁begin｜>",
    call_start="<｜tool▁call▁begin｜>",
    call=NamedCall(after_name="<｜tool▁sep｜>"),
    call_end="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)


def _json_list(name: str, marker: str, closer: str = "", call: JsonCall | None = None) -> ToolFormat:
    return ToolFormat(
        name=name, start=marker + "[", call=call or JsonCall(), separator=", ", end="]" + closer
    )


def _python_list(name: str, marker: str, closer: str) -> ToolFormat:
    call = NamedCall(arguments=LiteralArguments())
    return ToolFormat(name=name, start=marker + "[", call=call, separator=", ", end="]" + closer)


def _mistral(after_name: str, id_marker: str = "") -> ToolFormat:
    call = NamedCall(after_name=after_name, id_marker=id_marker, ids=_MISTRAL_IDS)
    return ToolFormat(name="mistral", call_start="[TOOL_CALLS]", call=call, separator="")


def _dsml(name: str, block: str, prefix: str = "｜DSML｜") -> ToolFormat:
    arguments = TaggedArguments(
        key_start=f'<{prefix}parameter name="',
        key_end='" string="true">',
        json_key_end='" string="false">',
        value_end=f"</{prefix}parameter>",
        end=f"</{prefix}invoke>",
    )
    return ToolFormat(
        name=name,
        start=f"<{prefix}{block}>\n",
        call_start=f'<{prefix}invoke name="',
        call=NamedCall(after_name='">\n', arguments=arguments),
        end=f"\n</{prefix}{block}>",
    )


def _gemma(name: str, marker: str, closer: str, delimiter: str, stop: str) -> ToolFormat:
    arguments = LiteralArguments(brackets="{}", assignment=":", delimiter=delimiter, sorted_keys=True)
    call = NamedCall(arguments=arguments)
    return ToolFormat(
        name=name, call_start=marker + "call:", call=call, call_end=closer, separator="", stop=(stop,)
    )


_TOOL_FORMATS = (
    ToolFormat(name="hermes", call_start="<tool_call>\n", call_end="\n</tool_call>"),
    ToolFormat(
        name="qwen3_coder", call_start="<tool_call>\n<function=", call=_QWEN_XML, call_end="\n</tool_call>"
    ),
    ToolFormat(
        name="seed_oss",
        call_start="<seed:tool_call>\n<function=",
        call=_QWEN_XML,
        call_end="\n</seed:tool_call>",
    ),
    ToolFormat(
        name="glm47",
        call_start="<tool_call>",
        call=NamedCall(
            after_name="\n",
            arguments=TaggedArguments(
                key_start="<arg_key>",
                key_end="</arg_key>\n<arg_value>",
                value_end="</arg_value>",
                end="</tool_call>",
            ),
        ),
        stop=("<|observation|>",),
    ),
    _gemma("gemma4", "<|tool_call>", "<tool_call|>", '<|"|>', stop="<|tool_response>"),
    _gemma(
        "functiongemma",
        "<start_function_call>",
        "<end_function_call>",
        "<escape>",
        "<start_function_response>",
    ),
    replace(
        _DEEPSEEK_V31,
        name="deepseek_v3",
        call_start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        call=NamedCall(after_name="\n```json\n"),
        call_end="\n```<｜tool▁call▁end｜>",
    ),
    _DEEPSEEK_V31,
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", "calls", prefix="｜DSML｜ "),
    _mistral("[ARGS]"),
    _mistral("[ARGS]", id_marker="[CALL_ID]"),
    _json_list("mistral", "[TOOL_CALLS]", call=JsonCall(id_key="id", ids=_MISTRAL_IDS)),
    _mistral(""),
    ToolFormat(
        name="kimi_k2",
        start="<|tool_calls_section_begin|>",
        call_start="<|tool_call_begin|>functions.",
        call=NamedCall(id_marker=":", ids=NumberedIds(), after_name="<|tool_call_argument_begin|>"),
        call_end="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
    ),
    ToolFormat(name="minimax", start="<tool_calls>\n", end="\n</tool_calls>"),
    ToolFormat(
        name="minimax_m2",
        start="<minimax:tool_call>\n",
        call_start='<invoke name="',
        call=NamedCall(
            after_name='">\n',
            arguments=TaggedArguments(
                key_start='<parameter name="', key_end='">', value_end="</parameter>", end="</invoke>"
            ),
        ),
        end="\n</minimax:tool_call>",
    ),
    ToolFormat(
        name="minimax_m3",
        start=f"{_MINIMAX_TAG}<tool_call>\n",
        call_start=f'{_MINIMAX_TAG}<invoke name="',
        call=NamedCall(after_name='">', arguments=NestedArguments(prefix=_MINIMAX_TAG, parent="invoke")),
        end=f"\n{_MINIMAX_TAG}</tool_call>",
    ),
    _json_list("granite", "<|tool_call|>"),
    _json_list("granite", "<tool_call>"),
    _json_list("nemotron_json", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("jamba", "<tool_calls>", "</tool_calls>"),
    _python_list("lfm2", "<|tool_call_start|>", "<|tool_call_end|>"),
    # The formats whose calls need no marker come last.
    ToolFormat(
        name="llama3_json",
        start="<|python_tag|>",
        call=JsonCall(arguments_key="parameters"),
        separator="; ",
        marker_optional=True,
        stop=("<|eom_id|>",),
    ),
    replace(_python_list("pythonic", "<|python_start|>", ""), marker_optional=True, stop=("<|python_end|>",)),
)
# For a forced call from a model whose format is unknown.
BARE_CALL = ToolFormat(name="json", marker_optional=True)
BARE_CALL_LIST = _json_list("json", "")

_THINK = ReasoningFormat(name="qwen3", start="<think>", end="</think>")
_REASONING_FORMATS = (
    _THINK,
    replace(_THINK, name="deepseek_r1", start_optional=True),
    replace(_THINK, name="granite", text_start="<response>", text_end="</response>"),
    ReasoningFormat(name="granite", start="Here is my thought process:", end="Here is my response:"),
    ReasoningFormat(name="mistral", start="[THINK]", end="[/THINK]"),
    ReasoningFormat(name="gemma4", start="<|channel>thought\n", end="<channel|>"),
    ReasoningFormat(name="seed_oss", start="<seed:think>", end="</seed:think>"),
    ReasoningFormat(name="minimax_m3", start="<mm:think>", end="</mm:think>"),
)

# vLLM's other names for the same formats.
TOOL_ALIASES = {
    "qwen3_xml": "qwen3_coder",
    "step3p5": "qwen3_coder",
    "mimo": "qwen3_coder",
    "granite4": "hermes",
    "glm45": "glm47",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
}
REASONING_ALIASES = dict.fromkeys(
    """
    deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 holo2 kimi_k2 mimo minimax_m2 minimax_m2_append_think
    nano_v3 nemotron_v3 olmo3 step3 step3p5
    """.split(),  # noqa: SIM905
    "qwen3",
)


def tool_formats() -> list[ToolFormat]:
    return [*(each for each in _plugin_formats() if isinstance(each, ToolFormat)), *_TOOL_FORMATS]


def reasoning_formats() -> list[ReasoningFormat]:
    return [*(each for each in _plugin_formats() if isinstance(each, ReasoningFormat)), *_REASONING_FORMATS]


@cache
def _plugin_formats() -> list[ToolFormat | ReasoningFormat]:
    found = []
    for name in sorted(entry_points(group=PLUGIN_GROUP).names):
        plugin = load_plugin(PLUGIN_GROUP, name)
        if not isinstance(plugin, ToolFormat | ReasoningFormat):
            raise ConfigError(
                f"the plugin {name} in {PLUGIN_GROUP} must be a ToolFormat or a ReasoningFormat"
            )
        found.append(plugin)
    return found
