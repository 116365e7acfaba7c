"""How each family of models writes a tool call."""

from headlong.chat.syntaxes.base import CallSyntax
from headlong.chat.syntaxes.gemma import GemmaSyntax
from headlong.chat.syntaxes.json_calls import JsonSyntax, MistralSyntax
from headlong.chat.syntaxes.xml_calls import XmlSyntax

# A template has the first syntax whose `signs` are all in it.
SYNTAXES: list[CallSyntax] = [
    # Qwen3.5 and Qwen3-Coder.
    XmlSyntax(
        signs=("<tool_call>", "<function=", "<parameter="),
        opening="<tool_call>",
        closing="</tool_call>",
        separator="\n",
        ends_reasoning=True,
    ),
    # Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3.
    JsonSyntax(
        signs=("<tool_call>", '"name"', '"arguments"'),
        opening="<tool_call>",
        closing="</tool_call>",
        padding="\n",
        separator="\n",
    ),
    # Granite 3.
    JsonSyntax(
        signs=("<|tool_call|>",), opening="<|tool_call|>", other_opening="<tool_call>", listed=True
    ),
    MistralSyntax(
        signs=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), opening="[TOOL_CALLS]", writes_id=True
    ),
    MistralSyntax(signs=("[TOOL_CALLS]", "[ARGS]"), opening="[TOOL_CALLS]"),
    JsonSyntax(signs=("[TOOL_CALLS]",), opening="[TOOL_CALLS]", listed=True),
    # Llama 3.1 to 3.3.
    JsonSyntax(
        signs=("<|start_header_id|>ipython", '"parameters"'),
        opening="<|python_tag|>",
        arguments="parameters",
        bare=True,
        parallel=False,
        end_token="<|eom_id|>",
    ),
    # Gemma 4.
    GemmaSyntax(
        signs=("<|tool_call>", '<|"|>'),
        opening="<|tool_call>",
        closing="<tool_call|>",
        ends_reasoning=True,
        end_token="<|tool_response>",
    ),
]
