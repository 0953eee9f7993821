"""Measures how many of the calls in PyTorch's own op tests `ampcheck capture` can replay.

    pip install expecttest
    python benchmarks/opinfo_coverage.py DIR
    ampcheck run DIR --backend torch

The calls are those made by the first six bf16 samples of each OpInfo that has bf16 on the CPU.
"""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

SAMPLES = 6


def make_calls(backward: bool) -> None:
    """Runs under capture, which also counts the calls that make a sample's tensors."""
    import torch

    warnings.simplefilter("ignore")
    unseen = torch._C.DisableTorchFunction
    with unseen():
        from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if torch.bfloat16 not in info.supported_dtypes("cpu"):
            continue
        trained = backward and torch.bfloat16 in info.supported_backward_dtypes("cpu")
        torch.manual_seed(0)
        samples = info.sample_inputs("cpu", torch.bfloat16, requires_grad=trained)
        for sample in itertools.islice(samples, SAMPLES):
            with contextlib.suppress(Exception):  # PyTorch refuses a few of its own samples
                result = info(sample.input, *sample.args, **sample.kwargs)
                with unseen():
                    results = result if isinstance(result, tuple | list) else [result]
                    ends = [x for x in results if getattr(x, "requires_grad", False)]
                    torch.autograd.backward(ends, [torch.randn_like(x) for x in ends])


def print_coverage(summary: Path) -> None:
    found = json.loads(summary.read_text())
    # A call whose values were not kept still has a case.
    refused = [each for each in found["not_covered"] if not each["reason"].startswith("its case")]
    calls, own = found["calls"], found["no_witness"]
    replayed = calls - sum(each["calls"] for each in refused)
    print(f"{replayed:,} of {calls:,} calls have a case ({replayed / calls:.1%}):")
    print(f"{replayed - own:6,}  a bundled formula\n{own:6,}  the same call in float64")
    print(f"The values of {found['covered']:,} were kept.")
    causes: dict[str, Counter[str]] = defaultdict(Counter)
    for each in refused:
        causes[each["reason"]][each["function"]] += each["calls"]
    print("Without a case:")
    for cause, functions in sorted(causes.items(), key=lambda item: -item[1].total()):
        names = ", ".join(f"{name} {count}" for name, count in functions.most_common())
        print(f"{functions.total():6,}  {cause}: {names}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for the capture, which is replaced")
    parser.add_argument("--backward", action="store_true", help="capture gradients too")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return make_calls(options.backward)
    capture = ["capture", __file__, "--out", str(options.out), "--overwrite"]
    command = [sys.executable, "-m", "ampcheck", *capture, "--", *sys.argv[1:], "--inside"]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return print_coverage(options.out / "captured.json")


if __name__ == "__main__":
    main()
