"""The output of `ampcheck sweep`."""

from rich.console import Console

from ampcheck._reports.text import STYLES, new_table, plain, print_wrapped, scientific, times
from ampcheck._results import Status
from ampcheck._sweep.record import EQUAL, NOT_FINITE, ROUNDED, Pair, Sweep

_CLASSES = {
    EQUAL: "none: equal to float64",
    ROUNDED: "correctly rounded",
    "1": "up to 1 ULP",
    "131072": "over 65,536 ULPs",
    NOT_FINITE: "NaN or inf is wrong",
}


def print_sweep(console: Console, sweep: Sweep) -> None:
    found = sweep.found
    kernel = f"{sweep.kernel} with " if sweep.kernel else ""
    pairs = sweep.values**2
    done = len(found.slabs) * pairs // sweep.slabs
    extent = f"all {pairs:,}" if sweep.is_complete else f"{done:,} of {pairs:,}"
    title = f"{sweep.op}, {sweep.dtype}, {kernel}{sweep.backend} on {sweep.place}: {extent} pairs"
    console.print(plain(title, "bold"))
    if done:
        table = new_table("error", "pairs", "share", numbers=2)
        for name, count in [*found.histogram.items(), ("unjudged", found.unjudged)]:
            label = f"up to {int(name):,} ULPs" if name.isdecimal() else name
            if count:
                table.add_row(_CLASSES.get(name, label), f"{count:,}", f"{100 * count / done:.3g}%")
        console.print(table)
    if found.worst:
        print_wrapped(console, f"Worst: {found.worst.ulps:.6g} ULPs, {_described(found.worst)}", "")
    if total := found.total:
        pooled = f"rel L2 {scientific(total.rel_l2)}, noise {times(total.noise)}"
        print_wrapped(console, f"Pooled: {pooled}, gain {scientific(total.gain)}", "")
    for detail in found.caveats.values():
        print_wrapped(console, detail, "")
    if finding := found.finding:
        console.print(plain(f"{finding.status} {finding.reason}", STYLES[finding.status]))
        print_wrapped(console, f"{finding.detail} Pairs over the tight budget: {found.outside:,}.")
        print_wrapped(console, _described(finding.pair) if finding.pair else "")
    elif sweep.is_complete:
        word = "pass*" if found.unjudged or found.caveats else "pass"
        console.print(plain(word, STYLES[Status.PASS]))
    if stop := sweep.stopped_by:
        console.print(plain(f"{stop.status} {stop.reason}", STYLES[stop.status]))
        print_wrapped(console, str(stop.detail))
    console.print()


def _described(pair: Pair) -> str:
    return f"at x={pair.x:.8g}, y={pair.y:.8g}: got {pair.got:.8g}, expected {pair.expected:.8g}"
