"""Places a kernel's faults in its source, and notes or raises them."""

import linecache
from dataclasses import dataclass
from pathlib import Path

from ampcheck._errors import shortened, shown_path
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._triton import KernelFault, Launches
from ampcheck._triton.ttir import Module, Operation


@dataclass
class Faults:
    """Those of one launch."""

    kernel: str
    module: Module
    library: Path  # a fault is placed at the innermost line outside it
    launches: Launches
    program: int | tuple[int, ...] = 0  # the one that is running

    def has(self, reason: Reason) -> bool:
        """Whether a further fault of this kind would add nothing."""
        launches = self.launches
        return reason in launches.hazards if reason.status is Status.WARN else bool(launches.fault)

    def report(
        self, reason: Reason, said: str, operation: Operation, cause: str | None = None
    ) -> None:
        """A baseline knows the fault by its `cause`, which must outlast an edit of the file."""
        launches, finding = self.launches, Finding(reason, said=said, cause=cause)
        if launches.raises:
            raise KernelFault(reason, said, *self.line(operation))
        if reason.status is Status.WARN:
            launches.hazards.setdefault(reason, finding)
        else:
            launches.fault = launches.fault or Verdict((finding,))

    def line(self, operation: Operation) -> tuple[str, int]:
        lines = self.module.lines_of(operation.location)
        return next((at for at in lines if not Path(at[0]).is_relative_to(self.library)), ("", 0))

    def where(self, operation: Operation) -> str:
        file, line = self.line(operation)
        source = shortened(linecache.getline(file, line).strip(), 100)
        return (
            f"{shown_path(Path(file))}:{line}, `{source}`"
            if file
            else f"some line of {self.kernel}"
        )

    def at(self, operation: Operation) -> str:
        """The start of a sentence on what the running program does."""
        return f"At {self.where(operation)}, program {self.program}"


def raise_at(error: Exception, file: str, line: int, kernel: str) -> None:
    """No Python frame runs a kernel's source, so one is made for the traceback."""
    width = len(linecache.getline(file, line).rstrip())
    code = compile(f"raise({'error':{max(width - 7, 5)}})", file, "exec")
    exec(code.replace(co_name=kernel, co_firstlineno=line), {"error": error.with_traceback(None)})
