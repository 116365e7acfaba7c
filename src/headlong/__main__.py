"""Where the command starts, so that Ctrl-C ends it quietly even while it imports."""

import gc
import signal
import sys
import threading
from typing import NoReturn

_INTERRUPTED = 128 + signal.SIGINT
# Long enough to leave the callback that lost the interrupt.
_RETRY_SECONDS = 0.05
# Imports and a vocabulary make a million objects and hardly a cycle. Python's own threshold would
# spend a third of a second on searching them.
_OBJECTS_PER_COLLECTION = 20_000


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> NoReturn:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # A shell starts background jobs with the signal ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = _retry_interrupt
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        from headlong import cli

        cli.main()
    except (KeyboardInterrupt, Exception):
        # Compiled modules turn an interrupt into errors of their own.
        if not interrupted:
            raise
        sys.exit(_INTERRUPTED)


def _retry_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finaliser, and every import runs some."""
    if lost.exc_type is KeyboardInterrupt:
        timer = threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGINT])
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(lost)


if __name__ == "__main__":
    main()
