"""Lets a long command clean up, however it is asked to stop."""

import signal
from collections.abc import Callable
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def stop_on_signals() -> None:
    """Each raises `KeyboardInterrupt`. Ray puts in a handler of its own, so call this after it."""

    def stop(_: int, __: FrameType | None) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    _handle_with(stop)


def ignore_signals() -> None:
    """So that another Ctrl-C does not cut the clean-up short."""
    _handle_with(lambda _, __: None)


def _handle_with(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, handler)
