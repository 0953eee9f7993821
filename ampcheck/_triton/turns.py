"""Runs programs one after another, but lets one that waits for another give way."""

from collections.abc import Callable, Iterator
from typing import Any

from greenlet import getcurrent, greenlet

_MOST_WAITING = 132 * 32  # programs that an H100 holds at once


class Stuck(Exception):
    """Raised in a program that would run for ever."""


def in_turns(programs: Iterator[Callable[[], object]], changes: Callable[[], int]) -> None:
    """Runs each to its end. `changes` counts the changes of memory."""
    waiting: dict[Any, int | None] = {}  # each with the count at which it can do nothing new
    has_more = True

    def run_the_rest() -> None:
        nonlocal has_more
        for program in programs:
            program()
        has_more = False

    try:
        while has_more or waiting:
            if has_more and len(waiting) < _MOST_WAITING:
                chosen = greenlet(run_the_rest)
                chosen.gr_context = getcurrent().gr_context
            else:
                chosen = next((x for x, count in waiting.items() if count != changes()), None)
                if chosen is None:
                    next(iter(waiting)).throw(Stuck)
                del waiting[chosen]
            count = chosen.switch()
            if not chosen.dead:
                waiting[chosen] = count
    finally:
        for each in waiting:
            each.throw()


def give_way(until_changed: int | None) -> None:
    """Lets other programs run: until memory has changed from this count, or for a turn."""
    getcurrent().parent.switch(until_changed)
