import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from headlong.core.memo import Memo


def test_what_was_used_least_recently_is_dropped():
    memo, made = Memo(2), []
    for key in "abacab":
        memo.get(key, lambda key=key: made.append(key))
    assert made == list("abcb")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_thing_is_made_once_and_neither_a_finder_nor_a_child_waits_for_that():
    memo, making, finish = Memo(2), threading.Event(), threading.Event()

    def slowly():
        making.set()
        finish.wait()
        return object()

    memo.get("b", lambda: "made")
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(memo.get, "a", slowly)
        making.wait()
        second = threads.submit(memo.get, "a", object)
        other = memo.get("b", object)
        child = multiprocessing.get_context("fork").Process(target=memo.get, args=("a", object))
        child.start()
        child.join(30)
        child.kill()
        finish.set()
    assert (other, child.exitcode) == ("made", 0)
    assert first.result() is second.result()
