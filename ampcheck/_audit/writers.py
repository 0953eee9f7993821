"""Which store, and which programs, wrote the elements that an exact run got wrong."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ampcheck._exact import Line, Writer
from ampcheck._formats import Array
from ampcheck._results import Finding, Reason


def written_by(wrong: Array, everyone: Array, writers: list[Writer]) -> Iterator[Finding]:
    """The note on the store that wrote most of the wrong elements, and on its programs."""
    numbers, counts = np.unique(wrong, return_counts=True)
    stores = Counter[tuple[Line | None, str | None]]()
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        stores[writers[number][:2]] += count
    ((line, kernel), count), *_ = stores.most_common()

    def programs(among: Array) -> list[tuple[int, ...]]:
        own = (writers[each] for each in np.unique(among).tolist())
        return sorted({each.program for each in own if each[:2] == (line, kernel)})

    # The last op of PyTorch code writes all of a result, whichever op is at fault.
    if line and (kernel or len({writers[x].line for x in np.unique(everyone).tolist()}) > 1):
        facts = {"at": str(line), "share": count / wrong.size}
        if kernel:
            guilty, total = programs(wrong), len(programs(everyone))
            facts |= {
                "kernel": kernel,
                "programs": _ranges(guilty),
                "guilty": len(guilty),
                "all": total,
            }
        yield Finding(Reason.WRITTEN_BY, facts)


def _ranges(programs: list[tuple[int, ...]], most: int = 4) -> str:
    """Such as "3 to 7, 12", or "(0, 1), (2, 1)" on a grid with several axes."""
    runs: list[list[tuple[int, ...]]] = []
    for each in programs:
        if runs and each == (*runs[-1][-1][:-1], runs[-1][-1][-1] + 1):
            runs[-1][1:] = [each]
        else:
            runs.append([each])
    words = [" to ".join(_label(each) for each in run) for run in runs]
    return ", ".join(words[:most] + ["..."] * (len(words) > most))


def _label(program: tuple[int, ...]) -> str:
    return str(program if program[1:] else program[0])
