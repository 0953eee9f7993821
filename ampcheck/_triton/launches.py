"""What passes between a worker and a backend that sees each launch of a Triton kernel."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ampcheck._results import Verdict


class TooLarge(Exception):
    """The interpreter would take too long."""


@dataclass
class Launches:
    """One series of calls: how its kernels are to be launched, and what that showed."""

    tuning: int = 0  # which choice of autotune configurations to take; 0 is the usual one
    seconds: float = float("inf")  # of estimated work, for each call
    interpreted: bool | None = None  # None until a Triton kernel is launched
    fault: Verdict | None = None
    race: str | None = None  # in words. It is no fault if the element is never read
    # It is raised again after the call, so that a fallback in the user's code cannot hide it.
    refusal: Exception | None = None
    # For each autotuned kernel, its configuration in words under each `tuning`.
    configurations: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tunings(self) -> tuple[str, ...]:
        """Each tuning in words: as many as give every kernel each of its configurations."""
        kernels = self.configurations.items()
        count = max((len(each) for _, each in kernels), default=0)
        return tuple(
            " and ".join(f"{name}({each[n % len(each)]})" for name, each in kernels)
            for n in range(count)
        )


class Launcher(ABC):
    @abstractmethod
    def launching(self, launches: Launches) -> contextlib.AbstractContextManager[object]:
        """While it is entered, kernels are launched as `launches` says, and are noted there."""
