"""The workload `agent`: ten turns with tools under a long system prompt, which edit a file."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import transformers

import headlong
from benchmarks.peer_programs import ask, gguf_file, llama_server
from benchmarks.peers import LLAMA_SETTINGS
from benchmarks.race import PAUSE_SECONDS
from benchmarks.serving import THEIR_PRECISIONS, server
from benchmarks.workloads import TOOL_MODEL, WORKLOADS, add_row_arguments
from headlong.backends.machine import usable_cores

Message: TypeAlias = dict[str, Any]

_TURNS, _SYSTEM_TOKENS, _MAX_TOKENS, _USUAL_ROWS = 10, 2000, 400, 3
# A conversation's system prompt shows the files of the rows after its own.
_ROWS_EACH = 20
_RULES = (
    "\n\nYou are a coding agent. Those are the project's other files. Use the tools to read, "
    "change and test solution.py. Always write the whole file. Keep your replies short."
)
_REQUESTS = [
    "Read solution.py.",
    "{instruction} Write the whole corrected file to solution.py with write_file.",
    "Run the tests of solution.py.",
    "Rename the function to solve. Write the whole new file to solution.py with write_file.",
    "Read solution.py again.",
]


def _tool(name: str, description: str, *arguments: str) -> Message:
    properties = {one: {"type": "string"} for one in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema},
    }


TOOLS = [
    _tool("read_file", "Read a file.", "path"),
    _tool("write_file", "Replace a file's content.", "path", "content"),
    _tool("run_tests", "Run the tests of a file.", "path"),
]


class Turn(NamedTuple):
    message: Message
    prompt_tokens: int
    cached_tokens: int
    written_tokens: int


Agent: TypeAlias = Callable[[list[Message]], Turn]


@dataclass
class Conversation:
    system: str
    row: dict[str, str]
    turns: list[Turn] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    writes: int = 0

    def play(self, agent: Agent) -> Iterator[None]:
        """Yields after each turn. Each contender hears its own answers, as it would in use."""
        messages: list[Message] = [{"role": "system", "content": self.system}]
        requests, self._file = iter(_REQUESTS * 2), self.row["input"]
        for _ in range(_TURNS):
            if messages[-1]["role"] != "tool":
                messages.append({"role": "user", "content": next(requests).format(**self.row)})
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            self.turns.append(turn := agent(messages))
            self.seconds.append(time.perf_counter() - started)
            messages.append(turn.message)
            for call in turn.message.get("tool_calls") or ():
                result = self._run(**call["function"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            yield

    def _run(self, name: str, arguments: Any) -> str:
        """Nothing that the model wrote is executed."""
        with suppress(KeyError, ValueError):
            if name == "write_file":
                self._file = (json.loads(arguments) if isinstance(arguments, str) else arguments)[
                    "content"
                ]
                self.writes += 1
                return "Written."
        return {"read_file": self._file, "run_tests": "All tests passed."}.get(name, "Bad call.")

    @property
    def prefilled_again(self) -> int:
        """Of what earlier turns had computed. An answer's last token never was."""
        return sum(
            max(0, before.prompt_tokens + before.written_tokens - 1 - after.cached_tokens)
            for before, after in pairwise(self.turns)
        )


def served(address: str, messages: list[Message]) -> Turn:
    body = {"messages": messages, "tools": TOOLS, "max_tokens": _MAX_TOKENS, "temperature": 0}
    reply = ask(f"{address}/v1/chat/completions", body | {"top_k": 1})
    usage, message = reply["usage"], reply["choices"][0]["message"]
    if reply["choices"][0]["finish_reason"] == "length":
        # llama.cpp reports a call that was cut off, and then fails on it in the history.
        for call in message.pop("tool_calls", ()):
            message["content"] = (message["content"] or "") + call["function"]["arguments"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(message, usage["prompt_tokens"], cached, usage["completion_tokens"])


def in_library(model: headlong.Model, messages: list[Message]) -> Turn:
    result = model.generate(messages, tools=TOOLS, max_new_tokens=_MAX_TOKENS)
    stats = result.stats
    return Turn(result.message, stats.prompt_tokens, stats.reused_tokens, len(result.token_ids))


def scenes(given: argparse.Namespace) -> Iterator[tuple[str, dict[str, str]]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(TOOL_MODEL)
    room = _SYSTEM_TOKENS - len(tokenizer.encode(_RULES))
    for number in range(given.rows or _USUAL_ROWS):
        row, *others = WORKLOADS["code-edit"].read(
            given.data, given.first + number * _ROWS_EACH, _ROWS_EACH
        )
        files = "".join(f"# {one['id']}.py\n{one['input']}\n" for one in others)
        yield tokenizer.decode(tokenizer.encode(files)[:room]) + _RULES, row


def contenders(given: argparse.Namespace, stack: ExitStack) -> dict[str, Agent]:
    agents: dict[str, Agent] = {}
    for draft in ("auto", "none"):
        address, _ = stack.enter_context(
            server(TOOL_MODEL, "--precision", given.precision, "--draft", draft)
        )
        agents[f"Headlong, `{draft}`"] = partial(served, address)
    model = headlong.load(TOOL_MODEL, precision=given.precision, device="cpu")
    agents["Headlong's library"] = partial(in_library, model)
    for setting in given.settings if given.llama_cpp else ():
        weights = gguf_file(
            TOOL_MODEL, THEIR_PRECISIONS[given.precision], given.llama_cpp, given.converted
        )
        flags = "--parallel", 1, "--ctx-size", 8192, "--jinja", *LLAMA_SETTINGS["agent"][setting]
        address = stack.enter_context(
            llama_server(weights, usable_cores(), given.llama_cpp, *flags)
        )
        agents[f"llama.cpp, {setting}"] = partial(served, address)
    return agents


def main() -> None:
    parser, settings = argparse.ArgumentParser(description=__doc__), list(LLAMA_SETTINGS["agent"])
    add_row_arguments(parser)
    parser.add_argument("--llama-cpp", type=Path, help="its folder")
    parser.add_argument("--settings", nargs="+", choices=settings, default=settings)
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    parser.add_argument("--precision", choices=list(THEIR_PRECISIONS), default="int8")
    given = parser.parse_args()
    given.converted.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        agents = contenders(given, stack)
        played: dict[str, list[Conversation]] = {name: [] for name in agents}
        for agent in agents.values():
            agent([{"role": "user", "content": "Hello."}])  # The first pass pays for page faults.
        for system, row in scenes(given):
            for own in played.values():
                own.append(Conversation(system, row))
            # Turn by turn, so that all meet the machine in the same state.
            for _ in zip(*(played[name][-1].play(agents[name]) for name in agents), strict=True):
                pass
    print("| | first turn | later turns | tokens | a second | files written | prefilled again |")
    print("|---" * 7 + "|")
    for name, own in played.items():
        first, later = sum(one.seconds[0] for one in own), sum(sum(one.seconds[1:]) for one in own)
        tokens = sum(turn.written_tokens for one in own for turn in one.turns)
        cells = [
            name,
            f"{first:.1f} s",
            f"{later:.1f} s",
            tokens,
            f"{tokens / (first + later):.1f}",
        ]
        cells += [sum(one.writes for one in own), sum(one.prefilled_again for one in own)]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
