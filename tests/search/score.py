"""How many reported bugs a default `compare` finds, and how many of their fixes it fails.

python tests/search/score.py MODULE [NAME]... [-v]
"""

import sys
import time
import warnings

import torch
from reported import bugs_in

import ampcheck


def judged(kernel, reference, call, **options):
    """The rows, and the text of the error or the warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            rows = ampcheck.compare(kernel, reference, call.args, call.kwargs, **options)
        except ampcheck.AuditError as error:
            return error.results, str(error)
    return rows, "\n".join(str(x.message) for x in caught if x.category is ampcheck.AuditWarning)


def failing(rows):
    return list(dict.fromkeys(row["case"] for row in rows if row["status"] in ("fail", "error")))


def main(module, names, is_verbose):
    torch.set_num_threads(1)
    bugs = {name: x for name, x in bugs_in(module).items() if name in names or not names}
    found = without_search = alarms = warned = 0
    for name, each in bugs.items():
        reference, faulty, fixed, example, _ = each.parts()
        start = time.process_time()
        sound, said = judged(fixed, reference, example)
        seconds, (rows, text) = time.process_time() - start, judged(faulty, reference, example)
        wrong = [case for case in failing(rows) if case not in failing(sound)]
        found, without_search = (
            found + bool(wrong),
            without_search + any("=" not in x for x in wrong),
        )
        alarms, warned = alarms + bool(failing(sound)), warned + bool(said and not failing(sound))
        fix = f"FAILS {failing(sound)}" if failing(sound) else "warns" if said else "passes"
        cases = len({row["case"] for row in sound})
        print(
            f"{name}: {wrong or 'MISSED'}. Its fix {fix}: {cases} cases, {seconds:.1f} s",
            flush=True,
        )
        print(*[text, said] * is_verbose, sep="\n", end="\n" * is_verbose)
    print(f"Found {found} of {len(bugs)}, and {without_search} without the search.", end=" ")
    print(f"Of the fixed kernels, {alarms} fail and {warned} warn.")


if __name__ == "__main__":
    main(sys.argv[1], [x for x in sys.argv[2:] if x != "-v"], "-v" in sys.argv)
