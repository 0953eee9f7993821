"""Runs three Triton libraries' own tests, unchanged, under `ampcheck emulate`.

    pip install transformers    # Liger's conftest.py imports it
    python benchmarks/suites/run.py FOLDER [SUITE]...

FOLDER gets the source distributions, and each test's outcome as JSON lines. A SUITE is a library's
name, or `planted` for the planted faults. It exits 1 if a failure is not in `failures.py`, if under
95% of a library's tests that ran pass, or if a planted fault is missed.
"""

import collections
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from failures import EXPLAINED


@dataclass(frozen=True)
class Suite:
    version: str
    tests: str
    sample: int
    left_out: tuple[str, ...] = ()  # the starts of paths that need more than Triton and PyTorch


SUITES = {
    # Its convergence tests need data sets and models, and the others NVIDIA's own compilers.
    "liger-kernel": Suite("0.8.7", "test", 1000, ("test/convergence", "test/cute", "test/cutile")),
    "conch-triton-kernels": Suite("1.3", "tests", 200),
    "late-interaction-kernels": Suite("0.4.5", "tests", 435),
}
OUTCOMES = ("skipped", "too large", "not emulated", "passed", "failed")

_STORE = "    tl.store(c + col_offsets, c_row, mask=mask)\n"
# What goes before the store of Liger's GeGLU, and the words by which a failure shows it. The first
# two change no element of the result.
PLANTED = {
    "none": ("pass", None),
    "a store past the end": (
        "tl.store(c + n_cols, 0.0, mask=program_id == tl.num_programs(0) - 1)",
        "writes outside c",
    ),
    "a load of another program's row": (
        "c_row += 0 * tl.load(c - stride, mask=program_id > 0, other=0)",
        "a GPU may",
    ),
    "a result that is 1% too large": ("c_row *= 1.01", "not close"),
}


def source_of(name: str, folder: Path) -> Path:
    version = SUITES[name].version
    source = folder / f"{name.replace('-', '_')}-{version}"
    if not source.exists():
        options = "--quiet", "--no-deps", "--no-binary", name, "--dest", folder
        command = [sys.executable, "-m", "pip", "download", *options, f"{name}=={version}"]
        subprocess.run(command, check=True)
        shutil.unpack_archive(f"{source}.tar.gz", folder, filter="data")
    return source


def run(source: Path, suite: Suite, results: Path, *more: str) -> tuple[dict, list[dict]]:
    """The counts of what was collected, and a row for each test of the sample."""
    results.unlink(missing_ok=True)
    settings = {"seed": 0, "results": str(results)} | vars(suite)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = {"AMPCHECK_SUITE": json.dumps(settings), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    options = "-p sampling -p no:cacheprovider -q --tb=short -o log_cli=false -o addopts="
    command = [sys.executable, "-m", "ampcheck", "emulate", "-m", "pytest", suite.tests]
    with results.with_suffix(".log").open("w") as log:
        subprocess.run(
            [*command, *options.split(), "--continue-on-collection-errors", *more],
            cwd=source,
            env=os.environ | variables | {"HF_HUB_OFFLINE": "1"},
            stdout=log,
            stderr=log,
            check=False,
        )
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    (counts,) = (row for row in rows if "test" not in row)
    tests = list({row["test"]: row for row in rows if "test" in row}.values())
    if len(tests) < counts["sampled"]:
        sys.exit(f"pytest ended early. See {log.name}")
    return counts, tests


def report(name: str, counts: dict, tests: list[dict]) -> bool:
    """Prints a library's counts and failures, and says whether they are good enough."""
    found = collections.Counter(row["outcome"] for row in tests)
    figures = counts | {outcome: found[outcome] for outcome in OUTCOMES}
    share = found["passed"] / (found["passed"] + found["failed"] + found["not emulated"])
    print(f"{name}: {', '.join(f'{n:,} {what}' for what, n in figures.items())}: {share:.1%}")
    causes = collections.Counter()
    for row in tests:
        if row["outcome"] == "not emulated":
            causes[row["said"]] += 1
        elif row["outcome"] == "failed":
            text = f"{row['test']} {row['said']}"
            known = (why for words, why in EXPLAINED[name].items() if re.search(words, text, re.S))
            causes[next(known, f"UNEXPLAINED: {row['test']}")] += 1
    for cause, count in causes.most_common():
        print(f"  {count:3} {cause}")
    return share >= 0.95 and not any(cause.startswith("UNEXPLAINED") for cause in causes)


def plant(folder: Path) -> bool:
    """Runs Liger's tests of GeGLU with each fault in a copy, and says whether all were found."""
    are_found = []
    for fault, (line, words) in PLANTED.items():
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(source_of("liger-kernel", folder), Path(scratch, "liger")))
            file = copy / "src/liger_kernel/ops/geglu.py"
            file.write_text(file.read_text().replace(_STORE, f"    {line}\n{_STORE}"))
            suite = Suite("", "test/ops/test_geglu.py", 8)
            _, tests = run(copy, suite, folder / "planted.jsonl")
        failed = [row["said"] for row in tests if row["outcome"] == "failed"]
        passed = sum(row["outcome"] == "passed" for row in tests)
        print(f"planted {fault}: {len(failed)} failed, {passed} passed. {[*failed, ''][0][:200]}")
        are_found.append(any(words in said for said in failed) if words else passed and not failed)
    return all(are_found)


def main(folder: str, *names: str) -> int:
    (home := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    are_good = [
        plant(home)
        if name == "planted"
        else report(name, *run(source_of(name, home), SUITES[name], home / f"{name}.jsonl"))
        for name in names or [*SUITES, "planted"]
    ]
    return 0 if all(are_good) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
