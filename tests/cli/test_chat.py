"""`headlong chat`, through a pipe and at a terminal."""

import os
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import CHAT
from typer.testing import CliRunner

import headlong
from headlong import HeadlongError
from headlong.api.runner import RequestRunner
from headlong.cli import app

TEMPLATE = "{% for m in messages %}{{ m.role }}[{{ m.content }}]{% endfor %}"


@pytest.fixture
def chatty(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def piped(chatty, monkeypatch, capsys):
    """Runs a conversation, and returns the messages of each request with the output."""

    def run(script, *flags):
        asked, prepare = [], RequestRunner.prepare

        def watched(runner, prompt, options):
            asked.append([(one["role"], one["content"]) for one in prompt])
            return prepare(runner, prompt, options)

        reading, writing = os.pipe()
        os.write(writing, script if isinstance(script, bytes) else script.encode())
        os.close(writing)
        with os.fdopen(reading) as stdin, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(RequestRunner, "prepare", watched)
            app(["chat", str(chatty), "--max-new-tokens", "6", *flags], standalone_mode=False)
        return asked, *capsys.readouterr()

    return run


def answer(folder, chat, **options):
    messages = [{"role": role, "content": content} for role, content in chat]
    return headlong.load(folder).generate(messages, max_new_tokens=6, **options).text


def test_each_line_is_a_message_that_follows_the_earlier_ones(piped, chatty):
    asked, out, err = piped("\ufeffone\r\n\r\ntwo", "--system", "be")
    first = [("system", "be"), ("user", "one")]
    assert asked == [first, [*first, ("assistant", answer(chatty, first)), ("user", "two")]]
    assert out == "".join(f"{answer(chatty, chat)}\n" for chat in asked)
    (first_used, none), (_, reused) = re.findall(r"context (\d+) of 2048, (\d+) reused", err)
    assert int(none) == 0
    assert int(reused) >= int(first_used) - 6


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("a\\\nb\n", "a\nb"),
        ('"""\n  a\\\n\n/clear\n"""\n', "  a\\\n\n/clear"),
        ('"""a b"""\n', "a b"),
        ('"""never\nclosed', "never\nclosed"),
        ("//clear\n", "/clear"),
        ("/etc/hosts is what?\n", "/etc/hosts is what?"),
        ("/help\na\n/exit\nb\n", "a"),
    ],
)
def test_how_a_message_is_written(piped, script, message):
    assert piped(script)[0] == [[("user", message)]]


def test_the_commands(piped, chatty):
    script = "a\n/undo\nb\n/clear\n/system be\nc\n/set temperature 2\n/set seed 5\n/retry\n"
    asked, out, _ = piped(script + "/system\n/set temperature\n/retry\n")
    with_system = [("system", "be"), ("user", "c")]
    assert asked == [[("user", "a")], [("user", "b")], with_system, with_system, [("user", "c")]]
    sampled = answer(chatty, with_system, temperature=2, seed=5)
    assert sampled != answer(chatty, with_system)
    assert out.endswith(f"{sampled}\n{answer(chatty, asked[-1])}\n")


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("/undo", "no message yet"),
        ("/think hard", "start with //think"),
        ("/set temprature 1", "Did you mean 'temperature'"),
        ("/set temperature hot", "temperature must be"),
        ("/set glossary [1]", r"\[1\]"),
        ("/set precision int8", "Unknown option 'precision'"),
        ("the cat " * 40, "context of 50 tokens is full.*/clear"),
        (b"caf\xe9", "not text in UTF-8.*--encoding"),
    ],
)
def test_a_script_ends_at_its_first_error(piped, script, error):
    with pytest.raises(HeadlongError, match=error):
        piped(script, "--context-length", "50")


def test_a_pipe_in_another_encoding(piped):
    assert piped("café\n".encode("utf-16"), "--encoding", "utf-16")[0] == [[("user", "café")]]


def test_an_answer_that_fills_the_context_says_so(piped):
    assert "cut off. The context of 9 tokens is full" in piped("a", "--context-length", "9")[2]


def test_a_model_without_a_template_is_refused(checkpoint):
    done = CliRunner().invoke(app, ["chat", str(checkpoint())])
    assert "has no chat template" in str(done.exception)


@contextmanager
def terminal(*arguments):
    """Gives a function that types some keys, and returns the output up to a pattern."""
    ours, theirs = os.openpty()
    # Only a controlling terminal turns Ctrl-C into a signal.
    start = (
        "import os, signal; os.login_tty(0); signal.signal(2, signal.default_int_handler); "
        "from headlong.__main__ import main; main()"
    )
    command = [sys.executable, "-c", start, "chat", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "INPUTRC": os.devnull}

    def type_until(keys, pattern=r">>> $"):
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(pattern.encode(), seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode(errors="replace")

    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        try:
            type_until("")
            yield type_until
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_at_a_terminal(chat):
    def reply(text):
        message = [{"role": "user", "content": text}]
        return chat.generate(message, max_new_tokens=8).text.replace("\n", "\r\n")

    answered = r"reused.*>>> $"
    with terminal(CHAT, "--max-new-tokens", 8) as type_until:
        # Ctrl-A goes to the start of the line, and two Ctrl-Ps to the message before /clear.
        assert reply("What is 2+2?") in type_until("is 2+2?\x01What \r", answered)
        type_until("/clear\r", r"\n.*>>> $")
        assert reply("What is 2+2?") in type_until("\x10\x10\r", answered)
        type_until("/oops\r", r"no command.*>>> $")
        type_until("/set max-new-tokens 4000\r", r"\n.*>>> $")
        type_until("/set min-new-tokens 4000\r", r"\n.*>>> $")
        type_until("Tell a story.\r", r"story\..*\w+ \w+ \w+")
        type_until("\x03", r"Stopped.*>>> $")
        type_until("/set min-new-tokens\r", r"\n.*>>> $")
        type_until("/set max-new-tokens 2\r", r"\n.*>>> $")
        assert int(re.search(r"(\d+) reused", type_until("Go on.\r", answered))[1]) > 50


def test_a_model_cannot_send_escapes_to_the_terminal(chatty, tokenizer):
    (escape,) = tokenizer.encode("\x1b")
    with terminal(chatty, "--max-new-tokens", 3, "--logit-bias", f'{{"{escape}": 99}}') as typed:
        assert r"\x1b\x1b\x1b" in typed("a\r", r"reused.*>>> $")
