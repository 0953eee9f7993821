"""Ctrl-C and SIGTERM end the script, and then wait until what was seen of it is written."""

import contextlib
import os
import signal
import sys
from typing import Any, Self

_SIGNALS = signal.SIGINT, signal.SIGTERM
SIGNALLED = tuple(128 + number for number in _SIGNALS)  # the exit codes


class Signals:
    status = 0  # the exit code for the signal that came, even if the script caught it
    are_held = False

    def __enter__(self) -> Self:
        self._before = {number: signal.getsignal(number) for number in _SIGNALS}
        self.take_over()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._give_back)
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()

    def take_over(self) -> None:
        """Sets our handlers. A background job starts with SIGINT ignored, and stays so."""
        for number, handler in self._before.items():
            if handler is not signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _give_back(self) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: Any) -> None:
        self.status = 128 + number
        if self.are_held:
            with contextlib.suppress(OSError):
                os.write(2, b"ampcheck stops once it has written what it saw.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            sys.exit(self.status)
