"""How many of a folder's KernelBench problems get a verdict from `ampcheck compare` with no option.

    python benchmarks/kernelbench.py FOLDER

Each problem is its own solution, so the right verdict is a pass.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MOST = 300  # seconds for one problem


def seconds_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def judged(problem, folder):
    """The exit code, the CPU's seconds, and the sizes or the error."""
    solution, results = folder / "solution.py", folder / "results.json"
    solution.write_bytes(problem.read_bytes() + b"\n\nclass ModelNew(Model):\n    pass\n")
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "ampcheck", "compare", problem, solution, "--json", results]
    start = seconds_of_children()
    try:
        ran = subprocess.run(command, capture_output=True, text=True, check=False, timeout=MOST)
    except subprocess.TimeoutExpired:
        return None, seconds_of_children() - start, "no verdict in time"
    seconds = seconds_of_children() - start
    if not results.exists():
        return ran.returncode, seconds, ran.stderr.strip()[-400:]
    found = json.loads(results.read_text(encoding="utf-8"))
    said = [str(found["environment"]["sizes"]["judged"] or "as stated")]
    bad = (x for x in found["results"] if x["status"] in ("fail", "error") or ran.returncode == 3)
    said += [f"{row['id']}: {row['detail']}" for row in bad][:1]
    return ran.returncode, seconds, " ".join(said)


def main(problems):
    codes, times = [], []
    with tempfile.TemporaryDirectory() as folder:
        for problem in sorted(problems.rglob("*.py")):
            code, seconds, said = judged(problem, Path(folder))
            print(f"{problem.stem}: exit {code}, {seconds:.0f} s, {said}", flush=True)
            codes.append(code)
            times.append(seconds)
    passed, failed = codes.count(0), codes.count(1)
    print(f"{passed + failed} of {len(codes)} got a verdict, of which {failed} are false alarms.")
    print(f"CPU seconds: median {statistics.median(times):.0f}, most {max(times):.0f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
