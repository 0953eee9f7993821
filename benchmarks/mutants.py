"""Plants faults and early casts in published Triton kernels, and counts what `compare` says.

    python benchmarks/mutants.py [NAME]... [--each N] [--seed N] [--only faults|casts]

Mutants are drawn at random from the lines that the example compiles. Whether one changes the result
is decided without an exact run: it does if it changes a bit of an output or a gradient, in 16 bits
or in fp32. One that does not compile, or raises, is drawn again. Each miss is printed. The exit
status is 1 if an unchanged kernel gets `wrong_logic`, or if a rate is below its target.
"""

import argparse
import functools
import itertools
import random
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from published import DTYPES, IN_FP16, KERNELS, example
from published.mutations import CAST, FAULTS, mutants_of, with_sources
from triton_libraries import outputs_and_gradients

import ampcheck
from ampcheck._backends.triton_ import Triton
from ampcheck._triton import Launches
from ampcheck._triton.lowering import Lowering
from ampcheck._triton.ttir import walk

# Each of the other chunked ops takes over 5 s for a mutant.
USUAL = [x for x in KERNELS if "chunk" not in x or x.endswith(("retention", "hgrn"))]
NARROW = {torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}
LEAST_CAUGHT, LEAST_NAMED = 0.95, 0.9
NOTICEABLE = 1.1  # times the unchanged kernel's error


def results(name, dtype):
    """The bits of the outputs and the gradients, from the kernel as it is written."""
    kernel, _, args, _ = example(name, dtype)
    with Triton("cpu").launching(Launches(seconds=60)):
        found = outputs_and_gradients(kernel, args)
    return [x.detach().double().nan_to_num(1e300).numpy().tobytes() for x in found]


def rows_of(name, dtype, **options):
    *call, own = example(name, dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = ampcheck.compare(*call, **own, **options)
    except ampcheck.AuditError as error:
        rows = error.results
    return {(row["case"], row["tensor"]): row for row in rows}


def candidates(name, dtype):
    """The mutants of the kernels that the example launches, on the lines that are in their IR."""
    functions, lines, lower = {}, set(), Lowering._lower

    def noting(lowering, kernel, *args):
        found = lower(lowering, kernel, *args)
        functions[kernel.fn], module = kernel, found[0].module
        for each in walk(*(x for function in module.functions.values() for x in function.regions)):
            lines.update(module.lines_of(each.location))
        return found

    with patch.object(Lowering, "_lower", noting):
        results(name, dtype)
    found = (x for each in functions.values() for x in mutants_of(each, NARROW[dtype]))
    return [each for each in found if not lines.isdisjoint(each.places)]


def effective(name, dtype, mutants, dtypes):
    """Those of the mutants that change a result. Each is planted while the caller has it."""
    before = {each: results(name, each) for each in dtypes}
    for mutant in mutants:
        with mutant.planted():
            try:
                changes = any(results(name, each) != before[each] for each in dtypes)
            except Exception:
                continue
            if changes:
                yield mutant


def new_failures(rows, before):
    """The reasons for which rows fail, that those of the unchanged kernel do not have."""

    def failures(row):
        return {x["reason"] for x in row["findings"] if x["status"] in ("fail", "error")}

    known = {key: failures(row) for key, row in before.items()}
    return {x for key, row in rows.items() for x in failures(row) - known.get(key, set())}


def on_fault(name, dtype, unchanged):
    if reasons := new_failures(rows_of(name, dtype, vary=False), unchanged(vary=False)):
        if reasons == {"wrong_logic"}:
            return "on the example, by the exact run alone"
        return "on the example, as " + ("wrong_logic" if "wrong_logic" in reasons else max(reasons))
    is_caught = new_failures(rows_of(name, dtype, effort=0), unchanged(effort=0))
    return "on a variation" if is_caught else "missed"


def on_cast(name, dtype, unchanged, mutant):
    """The row that counts is the warning or the failure whose error has grown most."""
    rows, before = rows_of(name, dtype, vary=False), unchanged(vary=False)
    if any(row["reason"] == "wrong_logic" for row in rows.values()):
        return "taken for wrong logic"

    def growth(key):
        return (rows[key]["rel_l2"] or float("inf")) / (before[key]["rel_l2"] or 1e-30)

    flagged = [key for key, row in rows.items() if row["status"] in ("warn", "fail")]
    noticed = [x for x in flagged if before[x]["status"] == "pass" or growth(x) > NOTICEABLE]
    if not noticed:
        return "harmless"
    findings = rows[max(noticed, key=growth)]["findings"]
    named = [x["facts"]["at"] for x in findings if x["reason"] == "rounding_line"]
    if not named:
        return "no line"
    file, _, line = named[0].rpartition(":")
    return "named" if (str(Path(file).absolute()), int(line)) in mutant.places else "another line"


def audit(name, given):
    """Counts the outcomes of one kernel's mutants."""
    dtype, counts = DTYPES["fp16" if name in IN_FP16 else "bf16"], Counter()
    draw, mutants = random.Random(f"{name}{given.seed}"), candidates(name, dtype)
    draw.shuffle(mutants)
    by_kind = {kind: [x for x in mutants if x.kind == kind] for kind in (*FAULTS, CAST)}
    # The kinds take turns, so that the commonest does not crowd out the rest.
    faults = filter(None, itertools.chain(*itertools.zip_longest(*map(by_kind.get, FAULTS))))
    sources = {each.function: each.function.src for each in mutants}

    @functools.cache
    def unchanged(**options):
        with with_sources(sources):  # a mutant may be planted now
            return rows_of(name, dtype, **options)

    logic = {row.get("logic") for row in unchanged(vary=False).values()}
    counts["unchanged", "wrong_logic" if "wrong" in logic else "no wrong_logic"] += 1
    plans = {"faults": (faults, (dtype, torch.float32)), "casts": (by_kind[CAST], (dtype,))}
    for group in [given.only] if given.only else plans:
        drawn = effective(name, dtype, *plans[group])
        for mutant in itertools.islice(drawn, given.each):
            if group == "faults":
                outcome = on_fault(name, dtype, unchanged)
            else:
                outcome = on_cast(name, dtype, unchanged, mutant)
            counts[group, outcome] += 1
            if not outcome.startswith(("on ", "named", "harmless")):
                print(f"  {outcome}: {mutant}", flush=True)
        drawn.close()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(KERNELS))
    parser.add_argument("--each", type=int, default=10, help="faults, and casts, for each kernel")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["faults", "casts"])
    given, total = parser.parse_args(), Counter()
    if unknown := [name for name in given.names if name not in KERNELS]:
        parser.error(f"no kernel is named {', '.join(unknown)}; --help lists them")
    for name in given.names or USUAL:
        total += (counts := audit(name, given))
        print(f"{name}:", ", ".join(f"{n} {x}" for (_, x), n in sorted(counts.items())), flush=True)
    for (group, outcome), count in sorted(total.items()):
        print(f"{group:10} {outcome:40} {count}")
    faults, casts = (sum(n for key, n in total.items() if key[0] == x) for x in ("faults", "casts"))
    is_met = total["faults", "missed"] <= (1 - LEAST_CAUGHT) * faults
    is_met &= total["casts", "named"] >= LEAST_NAMED * (casts - total["casts", "harmless"])
    is_false = total["unchanged", "wrong_logic"] + total["casts", "taken for wrong logic"]
    return 0 if is_met and not is_false else 1


if __name__ == "__main__":
    sys.exit(main())
