"""Runs `--ampcheck-tolerances` on samples of two libraries' own tests, under `ampcheck emulate`.

    pip install transformers    # Liger's conftest.py imports it
    python benchmarks/suites/tolerances.py FOLDER [SUITE]...

FOLDER gets the source distributions and the reports. A SUITE is a library's name, or `planted` to
confirm an entry: an error a little below its figure must pass, and one a little above must fail.
"""

import collections
import json
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from run import SUITES, Suite, run, source_of

SAMPLES = {"liger-kernel": 200, "late-interaction-kernels": 150}
_TEST = (
    "test/ops/test_fused_linear_cross_entropy.py::TestFusedLinearCrossEntropyAddmm::"
    "test_frozen_weight_trainable_input"
)
_RESULT = "    return loss, z_loss, token_accuracy, predicted_tokens, grad_input,"


def assertions_of(source: Path, suite: Suite, report: Path) -> tuple[list[dict], list[dict]]:
    """The report's lines, and each test's outcome."""
    _, tests = run(source, suite, report.with_suffix(".jsonl"), f"--ampcheck-tolerances={report}")
    return json.loads(report.read_text())["assertions"], tests


def survey(name: str, folder: Path) -> bool:
    suite = replace(SUITES[name], sample=SAMPLES[name])
    lines, tests = assertions_of(source_of(name, folder), suite, folder / f"{name}.json")
    print(f"{name}: {dict(collections.Counter(row['outcome'] for row in tests))}")
    # Where the right result is all zeros, no relative error shows.
    plain = [x for x in lines if not x["calls_expecting_zeros"]]
    detects = [float(x["detects"]) for x in plain]
    print(
        f"  {len(lines)} assertions, of which {len(plain)} never expect zeros. Of those, "
        f"{sum(x['accepts_zeros'] for x in plain)} would pass zeros and "
        f"{sum(x > 0.05 for x in detects)} an error of 5%. "
        f"The median detects {statistics.median(detects):.1e}."
    )
    for each in plain[:8]:
        print(f"  {each}")
    return bool(lines)


def plant(folder: Path) -> bool:
    """Scales the gradient that one of Liger's assertions checks, in a copy of the library."""

    def tried(factor: float) -> tuple[float, str]:
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(source_of("liger-kernel", folder), Path(scratch, "liger")))
            file = copy / "src/liger_kernel/ops/fused_linear_cross_entropy.py"
            file.write_text(
                file.read_text().replace(_RESULT, f"    grad_input *= {factor}\n{_RESULT}")
            )
            (line,), (test,) = assertions_of(copy, Suite("", _TEST, 1), folder / "planted.json")
        print(f"{line['file']}:{line['line']}, the gradient times {factor:.3g}: {test['outcome']}")
        return line["detects"], test["outcome"]

    detects, outcome = tried(0)
    near = [tried(1 + share * detects)[1] for share in (0.98, 1.02)]
    print(f"It detects {detects:.0%}.")
    return [outcome, *near] == ["passed", "passed", "failed"]


def main(folder: str, *names: str) -> int:
    (home := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    are_good = [
        plant(home) if name == "planted" else survey(name, home)
        for name in names or [*SAMPLES, "planted"]
    ]
    return 0 if all(are_good) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
