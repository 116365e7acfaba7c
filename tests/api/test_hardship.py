"""Ctrl-C, a cap on memory, cut-off files and a cache that cannot be written."""

import shutil
import signal
import subprocess
import sys
import time

import pytest
from ray_cluster import start, until
from support import CHAT, answer_of

import headlong

ENDLESS = ["--min-new-tokens", 4000, "--max-new-tokens", 4000]
COMMANDS = {
    "generate": ["Tell a story.", *ENDLESS],
    "edit": ["text.txt", "--write", *ENDLESS],
    "run": ["text.txt", "-o", "out.jsonl", *ENDLESS],
    "bench": ["text.txt", *ENDLESS],
    "train": ["text.txt", "-o", "drafter"],
    "serve": ["--port", 0],
}


def heeding_ctrl_c():
    """A shell starts background jobs with the signal ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("command", COMMANDS)
def test_ctrl_c_ends_a_command_quietly(command, chat, tmp_path):
    text = "".join(f"She have {count} cats.\n\n" for count in range(200))
    (tmp_path / "text.txt").write_text(text)
    arguments = [command, CHAT, *COMMANDS[command], "--threads", 1]
    with start(
        *arguments, cwd=tmp_path, stdout=subprocess.DEVNULL, preexec_fn=heeding_ctrl_c
    ) as process:
        until(lambda: process.memory_info().rss > 300 * 2**20, process)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    # A server that has begun to listen takes it as the order to stop.
    assert process.returncode == 130 or (command, process.returncode) == ("serve", 0)
    assert "Traceback" not in said
    assert (tmp_path / "text.txt").read_text() == text


@pytest.mark.parametrize("module", ["typer", "headlong.engine.registry"])
@pytest.mark.parametrize("way", ["press", "disguise", "Finalised"])
def test_ctrl_c_during_an_import_ends_a_command_quietly(module, way):
    program = f"""if True:
        import signal, sys, time

        def press():
            signal.raise_signal(signal.SIGINT)

        def disguise():
            try:
                press()
            except KeyboardInterrupt:
                raise ImportError from None

        class Finalised:
            def __del__(self):
                press()

        class Finder:
            def find_spec(name, *_):
                if name == {module!r}:
                    {way}()
                    for _ in range(1000):
                        time.sleep(0.01)

        sys.meta_path.insert(0, Finder)
        from headlong.__main__ import main

        main()
    """
    command = [sys.executable, "-c", program, "methods"]
    done = subprocess.run(command, capture_output=True, preexec_fn=heeding_ctrl_c, check=False)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_cap_on_memory_is_named_or_changes_nothing(chat):
    program = """if True:
        import resource, sys, psutil, headlong, headlong.api.loading
        cap = psutil.Process().memory_info().vms + int(sys.argv[2]) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            print(headlong.load(sys.argv[1], threads=2).generate("Hi", max_new_tokens=8).token_ids)
        except headlong.HeadlongError as error:
            print(error)
    """
    said = [
        subprocess.check_output([sys.executable, "-c", program, CHAT, str(room)], text=True).strip()
        for room in (100, 400, 600, 3000)
    ]
    ids = str(chat.generate("Hi", max_new_tokens=8).token_ids)
    assert said[-1] == ids != said[0]
    assert all(line == ids or "fit in memory" in line or "Out of memory" in line for line in said)


def test_each_file_of_a_checkpoint_may_be_cut_off(checkpoint, tmp_path):
    for whole in checkpoint().iterdir():
        folder = shutil.copytree(checkpoint(), tmp_path / whole.name)
        (folder / whole.name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 2 + 1])
        with pytest.raises(headlong.HeadlongError, match=r"download|chat template"):
            headlong.load(folder).generate("the", max_new_tokens=1)


def test_a_cache_that_cannot_be_written_changes_nothing(checkpoint, llama, tmp_path, monkeypatch):
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADLONG_CACHE", str(tmp_path / "file" / "cache"))
    options = {"max_new_tokens": 8, "draft": "knn-ssd"}
    answer = headlong.load(checkpoint()).generate("the", **options)
    assert answer_of(answer) == answer_of(llama.generate("the", max_new_tokens=8, draft="none"))
