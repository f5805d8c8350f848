"""SIGTERM or Ctrl-C during training: it is noted, and acted on where the learner's state can be saved."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_signals: list[int] = []
_watches: list[Callable[[], None]] = []


class Stopped(SystemExit):
    def __init__(self, status: int = 128 + signal.SIGTERM) -> None:
        super().__init__(status)


def request(number: int = signal.SIGTERM, frame: object = None) -> None:
    _signals.append(number)


def requested() -> bool:
    return bool(_signals)


def check() -> None:
    """Every long wait calls this."""
    for watch in _watches:
        watch()
    if _signals:
        raise Stopped(128 + _signals[0])


@contextmanager
def watching(watch: Callable[[], None]) -> Iterator[None]:
    """`watch` raises if there is no point in waiting any longer."""
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.remove(watch)


@contextmanager
def deferred() -> Iterator[None]:
    """Schedulers and launchers may each pass the signal on, so a second one changes nothing."""
    # A script's background job ignores Ctrl-C.
    heeded = (n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) != signal.SIG_IGN)
    previous = {number: signal.signal(number, request) for number in heeded}
    try:
        yield
        check()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _signals.clear()
