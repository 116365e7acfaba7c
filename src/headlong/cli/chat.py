"""`headlong chat`: a conversation in the terminal."""

import re
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.chat_input import QUOTES, messages
from headlong.cli.terminal import printed, report, speed, with_prefill_progress
from headlong.core import checks
from headlong.core.errors import HeadlongError, TooLongError, unknown_name
from headlong.core.options import FIELDS, NO_CHAT, tagged
from headlong.core.result import Chunk, Result

if TYPE_CHECKING:
    from headlong.api.runner import RequestRunner

# The usual limit follows the input's length, and would cut off the answer to a short question.
_ANSWER_TOKENS = 8192
# A message may well start with a path, such as /etc/hosts.
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)
_HELP = f"""\
/system [TEXT]     Set the system prompt, or remove it.
/set NAME [VALUE]  Set an option, as in /set temperature 0.7, or restore its default.
/retry             Answer the last message again.
/undo              Take back the last message and its answer.
/clear             Start again, with the same system prompt and options.
/exit              End the conversation, as Ctrl-D does. Ctrl-C only stops an answer.

For several lines, end each but the last with \\, or put {QUOTES} around them.
Start with // to send a message that starts with /."""


@flags.with_shared(NO_CHAT)
def chat(
    model: flags.ModelName,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of piped input; by default, UTF-8.")
    ] = None,
    show_drafts: flags.ShowDrafts = False,
    **shared: Any,
) -> None:
    """Hold a conversation. With piped input, each line is a message."""
    loading, options = flags.split(shared)
    runner = flags.load_runner(model, loading)
    if runner.builder.prompts.tokenizer.chat_template is None:
        raise HeadlongError(
            f"{model} has no chat template, so it cannot hold a conversation. Choose a model that "
            "is tuned for chat, often named Instruct, or give this one a prompt with headlong "
            "generate."
        )
    runner.builder.options(options)
    conversation = _Conversation(runner, system or "", options, show_drafts)
    if at_terminal := sys.stdin.isatty():
        report("Type a message. /help lists the commands, and Ctrl-D ends the conversation.")
    for message in messages(encoding):
        try:
            conversation.take(message)
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            report("Stopped.")
        except HeadlongError as error:
            # A script's later lines would be answered without the one that they follow.
            if not at_terminal:
                raise
            report(f"Error: {error}")


class _Conversation:
    def __init__(
        self, runner: "RequestRunner", system: str, options: dict[str, Any], show_drafts: bool
    ) -> None:
        self._requests, self._show_drafts = runner, show_drafts
        self._system, self._options = system, options
        # Each message with its answer.
        self._turns: list[tuple[str, str]] = []

    def take(self, message: str) -> None:
        if (command := _COMMAND.fullmatch(message.rstrip())) is None:
            self._answer(self._turns, message[message.startswith("//") :])
            return
        match command[1], command[2]:
            case "/system", text:
                self._system = checks.text("The system prompt", text or "")
            case "/set", text:
                self._set(*(text or "").split(maxsplit=1))
            case "/retry" | "/undo", None if not self._turns:
                raise HeadlongError("There is no message yet.")
            case "/retry", None:
                self._answer(self._turns[:-1], self._turns[-1][0])
            case "/undo", None:
                self._turns.pop()
            case "/clear", None:
                self._turns = []
            case "/exit" | "/quit" | "/bye", None:
                raise typer.Exit
            case "/help" | "/?", None:
                report(_HELP)
            case name, _:
                raise HeadlongError(
                    f"This is no command: {message[:40]}. /help lists them. To send it to the "
                    f"model, start with /{name}."
                )

    def _set(self, name: str = "", text: str = "") -> None:
        if not name:
            raise HeadlongError("Name an option, as in /set temperature 0.7.")
        settable = [one for one in FIELDS if one not in tagged(FIELDS, NO_CHAT)]
        if (name := name.lstrip("-").replace("-", "_")) not in settable:
            raise unknown_name("option", name, settable)
        given = flags.split({name: flags.as_flag(name, text)})[1] if text else {}
        options = {key: one for key, one in self._options.items() if key != name} | given
        self._requests.builder.options(options)
        self._options = options

    def _answer(self, earlier: list[tuple[str, str]], message: str) -> None:
        chat = [{"role": "system", "content": self._system}] if self._system else []
        for asked, answered in earlier:
            chat += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        chat.append({"role": "user", "content": message})
        runner, options = self._requests, self._options
        # A diffusion model pays for every position that it may fill.
        if not (runner.builder.options(options).max_new_tokens or runner.scheduler.backend.masking):
            options = options | {"max_new_tokens": _ANSWER_TOKENS}
        try:
            task = runner.prepare(chat, options)
        except TooLongError:
            raise HeadlongError(f"The message does not fit. {self._room()}") from None
        text, result = "", None

        def note(chunk: Chunk) -> Chunk:
            nonlocal text
            text += chunk.text
            return chunk

        try:
            with (
                closing(runner.stream(task)) as stream,
                closing(with_prefill_progress(runner.scheduler, stream)) as chunks,
            ):
                for chunk in printed(map(note, chunks), self._show_drafts):
                    result = chunk.result
        finally:
            # What the user has seen of a stopped answer stays in the conversation.
            if text or result:
                self._turns = [*earlier, (message, text)]
            print(flush=True)
        assert result is not None
        self._report(result)

    def _report(self, result: Result) -> None:
        stats, prompts = result.stats, self._requests.builder.prompts
        tokens = len(result.token_ids)
        used = stats.prompt_tokens + tokens * (not prompts.has_encoder)
        context = f"context {used} of {prompts.context_length}, {stats.reused_tokens} reused"
        report(f"{speed(tokens, stats.seconds, stats.passes)}; {context}", dim=True)
        if result.finish_reason == "length":
            limit = "To allow more, use /set max-new-tokens or --max-new-tokens."
            full = used >= prompts.context_length
            report(f"The answer was cut off. {self._room() if full else limit}")

    def _room(self) -> str:
        prompts = self._requests.builder.prompts
        longer = ", or start with a larger --context-length" * prompts.extensible
        return (
            f"The context of {prompts.context_length} tokens is full. Make room with /undo or "
            f"/clear{longer}."
        )
