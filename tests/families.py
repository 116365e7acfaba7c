"""Tiny chat models with the markers of each family, and a guide that dictates their answers.

The templates are written for these tests, and lay a chat out as the families' own do.
"""

import json
from dataclasses import dataclass

import tiny
import tokenizers

import headlong

CALL_ARGUMENTS = "{{ call.function.arguments | tojson }}"


@dataclass(frozen=True)
class Family:
    # How the template shows a call.
    call: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    # What else the real template mentions.
    hint: str = ""
    # Of the model's turn, and of its answer within that.
    turn: str = "\nassistant:"
    final: str = ""

    @property
    def template(self):
        calls = f"{{% for call in m.tool_calls or [] %}}{self.call}{{% endfor %}}"
        return (
            f"{{# {self.hint} #}}"
            "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
            "{% for m in messages %}"
            f"{{% if m.role == 'assistant' %}}{{{{ {json.dumps(self.turn)} }}}}"
            f"{{% if m.content %}}{self.final}{{{{ m.content }}}}{{% endif %}}"
            f"{calls * bool(self.call)}"
            "{% else %}{{ m.role }} {{ m.name }} {{ m.tool_call_id }}:{{ m.content }}{% endif %}"
            "</s>{% endfor %}"
            f"{{% if add_generation_prompt %}}{{{{ {json.dumps(self.turn)} }}}}{{{{ opening }}}}"
            "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
        ).replace("<think></think>", "<think></think>" * ("<think>" in self.hint))


_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_HERMES = (
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": '
    f"{CALL_ARGUMENTS}}}\n</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, one in v | dictsort %}{{ k }}:{{ value(one) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for one in v %}{{ value(one) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "hermes": Family(_HERMES, added=_TAGS, hint="<think>"),
    "hermes-in-plain-text": Family(_HERMES, hint="<think>"),
    "qwen3.5": Family(
        "<tool_call>\n<function={{ call.function.name }}>\n"
        "{% for key, one in call.function.arguments.items() %}<parameter={{ key }}>\n"
        "{{ one if one is string else one | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        added=_TAGS,
        hint="<think>",
    ),
    "granite3": Family("", special=("<|tool_call|>",), hint="<|tool_call|>"),
    "llama3": Family(
        f'{{"name": "{{{{ call.function.name }}}}", "parameters": {CALL_ARGUMENTS}}}',
        special=("<|python_tag|>", "<|eom_id|>"),
        hint="<|start_header_id|>ipython",
    ),
    "mistral-nemo": Family("[TOOL_CALLS][{{ call.function | tojson }}]", special=("[TOOL_CALLS]",)),
    "mistral": Family(
        f"[TOOL_CALLS]{{{{ call.function.name }}}}[CALL_ID]{{{{ call.id }}}}[ARGS]{CALL_ARGUMENTS}",
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        hint="[THINK]",
    ),
    "gemma4": Family(
        _GEMMA_VALUE + "<|tool_call>call:{{ call.function.name }}"
        "{{ value(call.function.arguments) }}<tool_call|>",
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        hint="<channel|>",
    ),
    "gpt-oss": Family(
        "<|channel|>commentary to=functions.{{ call.function.name }} <|constrain|>json<|message|>"
        + CALL_ARGUMENTS,
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"),
        turn="<|start|>assistant",
        final="<|channel|>final<|message|>",
    ),
}


def save_family(folder, family, **settings):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(family.special)})
    tokenizer.add_tokens([tokenizers.AddedToken(one, normalized=False) for one in family.added])
    tokenizer.chat_template = family.template
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    room = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**15}
    return tiny.save_checkpoint(folder, "llama", tokenizer=tokenizer, settings=room)


def tokenizer_of(model):
    return model._runner.builder.prompts.tokenizer


class Dictation(headlong.Guide):
    """Makes the model write a text and end, as far as a grammar lets it."""

    def __init__(self, model, text=""):
        self._tokenizer = tokenizer_of(model)
        self.say(text)

    def say(self, text):
        self.tokens = [*self._tokenizer.encode(text, special=False), tiny.END]

    def adjust(self, logits, context):
        logits[self.tokens[min(len(context.token_ids), len(self.tokens) - 1)]] += 1000
        return logits


def function(name, strict=False, required=None, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
