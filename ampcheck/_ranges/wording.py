"""A report in sentences, for the terminal, the page and the JSON alike."""

import math
from collections.abc import Iterable
from pathlib import Path

from ampcheck._errors import printable
from ampcheck._formats import FP32, SPELLINGS
from ampcheck._ranges.histogram import MOST_LOST, Window
from ampcheck._ranges.record import Cause, Fault, Pass, Site
from ampcheck._ranges.report import Report
from ampcheck._reports.text import counted

UNWATCHED = "Not watched: the inside of a fused kernel."
_CASTS_UNSEEN = (
    "In an fp32 script, a cast to fp32 leaves no trace. If the code has such casts, or the port "
    "will use autocast, predict from a run in bf16."
)
_MANY_UPDATES = 0.1  # the share of lost updates from which the advice speaks of them
_NAMED = 3


def module_name(module: str) -> str:
    return printable(module).replace("\n", "\\n") or "(no module)"


def dtype_name(dtype: str) -> str:
    return SPELLINGS[dtype].name if dtype in SPELLINGS else dtype


def power(factor: float) -> str:
    return "1" if factor == 1 else f"2^{math.log2(factor):.0f}"


def percent(share: float) -> str:
    return "0" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}"


def shown_file(file: str, folder: Path) -> str:
    """The path relative to `folder`, or to the installed packages, if it lies there."""
    path = Path(file.rpartition("-packages/")[2])
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def title(report: Report) -> str:
    judged = " and ".join(map(dtype_name, report.judged))
    what = f"Ranges of the {judged or 'float'} tensors"
    if report.is_prediction:
        what = f"Ranges in {report.fmt.name}, predicted from the {judged} tensors"
    passes = report.record.backward_passes
    backward = f"{passes:,} backward pass{'' if passes == 1 else 'es'}"
    return f"{what}: {counted(report.record.ops, 'op')}, {backward}."


def overflow_lines(report: Report, folder: Path) -> list[str]:
    if not report.faults:
        skipped = report.record.scaler and report.record.scaler.skipped
        verb = "would overflow" if report.is_prediction else "overflowed"
        return [f"No watched value {verb}{', but in steps that were skipped' if skipped else ''}."]
    fault = report.faults[0]
    site = fault.site
    lines = [f"First {_kind(fault)}: {_op_at(site)}", f"at {_line(site, folder)}"]
    if site.library:
        lines.append(f"inside {shown_file(site.library, folder)}")
    return [*lines, _cause(fault)]


def _kind(fault: Fault) -> str:
    return "overflow" if fault.cause is Cause.OVERFLOW else "NaN" if fault.is_nan else "inf"


def _op_at(site: Site) -> str:
    pass_ = f"backward of {site.forward_op}" if site.forward_op else site.pass_
    return f"{site.op} ({pass_}) {f'in {module_name(site.module)}' if site.module else ''}".strip()


def _line(site: Site, folder: Path) -> str:
    return f"{shown_file(site.file, folder)}:{site.line}" if site.file else "an unknown line"


def _cause(fault: Fault) -> str:
    name, value = dtype_name(fault.dtype), "NaN" if fault.is_nan else "inf"
    if fault.cause is Cause.UNSEEN:
        return f"The op did not make it: the {value} came from data or code that is not watched."
    if fault.cause is Cause.WRITTEN:
        return f"The script wrote this {value}, and it reached the loss or a gradient."
    if fault.cause is Cause.UNDEFINED:
        return f"It made {value} in {name}: its inputs have no finite result, as in x/0 or log(0)."
    if fault.cause is Cause.UNDERFLOW:
        return f"It needs a nonzero input, and its {fault.magnitude:.3g} is zero in {name}."
    largest = SPELLINGS[name].largest if name in SPELLINGS else math.inf
    if fault.magnitude is None:
        return f"It made {value} from finite inputs in {name}. The true magnitude is not known."
    if fault.magnitude <= largest:
        return f"Its result of {fault.magnitude:.3g} fits {name}, but a value inside it did not."
    return f"The result reaches {fault.magnitude:.3g}, and {name} ends at {largest:.6g}."


def summary_lines(report: Report, folder: Path) -> list[str]:
    lines = []
    if scaler := report.record.scaler:
        lines.append(
            f"GradScaler skipped {scaler.skipped:,} of {counted(scaler.steps, 'step')}. "
            f"Gradients are shown at its last scale, {scaler.scale:.6g}."
        )
    if window := report.scale_by:
        span = " to ".join(dict.fromkeys(map(power, window)))
        lines.append(f"Loss scale: the present one times {span} works.")
    elif report.window and not report.incurable:
        least, most = map(power, report.window)
        lines.append(
            f"Loss scale: none works. The small gradients need the present one times {least}, "
            f"and the large ones allow {most}."
        )
    if share := report.lost_updates:
        lines.append(f"Weight updates too small to change {report.fmt.name}: {percent(share)}.")
    if report.harmless:
        first, *more = report.harmless
        fate = "ends in a saturated function" if first.cause is Cause.OVERFLOW else "is discarded"
        lines.append(
            f"No finding: the {_kind(first)} of {_op_at(first.site)}, at "
            f"{_line(first.site, folder)}, {fate}."
            + (f" The JSON lists {len(more)} more." if more else "")
        )
    if report.faults and report.is_prediction and report.judged == [FP32.numpy_name]:
        lines.append(_CASTS_UNSEEN)
    if report.script_status:
        lines.append(f"The script ended with status {report.script_status}. This covers what ran.")
    return [*lines, *notes(report)]


def notes(report: Report) -> list[str]:
    return [*sorted(report.record.notes), *sorted(report.record.gaps), UNWATCHED]


def advice(report: Report) -> str:
    """One sentence, on the gravest matter."""
    if not report.record.ops:
        return "The script made no float tensor that ampcheck could watch."
    if report.incurable:
        return _for_fault(report, report.incurable[0])
    window, scaler, lost = report.window, report.record.scaler, report.lost_updates or 0
    if window and not window.is_open:
        return _for_no_window(report, window)
    if window and scaler and report.faults:
        scale = scaler.scale * window.advised
        return f"GradScaler has not found a scale that works: give it init_scale={scale:.6g}."
    if window and not window.min <= 1 <= window.max and not (scaler and window.max < 1):
        harm = "overflow" if window.max < 1 else "are lost to zero"
        return f"Gradients {harm}: multiply the loss scale by {power(window.advised)}."
    if report.faults:
        return "Gradients overflow: lower the loss scale, and run this again."
    if lost > _MANY_UPDATES or report.lost_in_optimizer > MOST_LOST:
        return (
            f"The values fit {report.fmt.name}, but the optimizer loses too much to rounding: keep "
            "the weights in fp32, as autocast does."
        )
    if report.record.gaps:
        return "Not all of the script was watched, so it may still overflow."
    if _is_wide(report.fmt.name) and not report.is_prediction:
        return "To learn what a narrower format would do, add --dtype fp16."
    if window and window.max < 1:
        return "GradScaler's last scale is too large, and it will lower that by itself."
    rest = ", and the loss scale can stay" if window else ""
    return f"What was watched fits {report.fmt.name}{rest}."


def _for_fault(report: Report, fault: Fault) -> str:
    site = fault.site
    where = module_name(site.module) if site.module else f"line {site.line}"
    if fault.cause is Cause.UNSEEN:
        return f"Look at the data, or the unwatched kernel, that feeds {site.op} in {where}."
    if site.pass_ is Pass.OPTIMIZER:
        return (
            "No loss scale helps: keep the weights, and so the optimizer's arithmetic and its eps, "
            "in fp32, as autocast does."
        )
    if fault.cause not in (Cause.OVERFLOW, Cause.UNDERFLOW):
        return (
            f"No loss scale helps: look at the inputs of {site.op} in {where}, for a fully masked "
            "row, or for a zero that in fp32 would be a small number."
        )
    modules = [each.site.module for each in report.incurable if each.cause is Cause.OVERFLOW]
    names = _listed([where, *map(module_name, filter(None, modules))])
    if _is_wide(fault.dtype):
        return f"No loss scale or wider format helps: find what makes the values in {names} grow."
    return f"No loss scale helps: run {names} in fp32 or bf16."


def _is_wide(dtype: str) -> bool:
    return dtype not in SPELLINGS or SPELLINGS[dtype].largest > 1e30


def _for_no_window(report: Report, window: Window) -> str:
    rows = [row for row in report.rows if row.pass_ is Pass.BACKWARD]
    rows.sort(key=lambda row: row.headroom)
    large = [row for row in rows if row.histogram.largest * window.min > report.fmt.largest]
    small = [row for row in rows if row.histogram.times(window.max).lost(report.fmt) > MOST_LOST]
    ends = [
        f"the {end} ({_listed(module_name(row.module) for row in found)})"
        for end, found in (("largest", large), ("smallest", small[::-1]))
        if found
    ]
    return f"No loss scale fits all gradients: keep {' or '.join(ends)} in fp32 or bf16."


def _listed(names: Iterable[str]) -> str:
    *first, last = unique = list(dict.fromkeys(names))
    if len(unique) > _NAMED + 1:
        first, last = unique[:_NAMED], f"{len(unique) - _NAMED} more modules"
    return f"{', '.join(first)} and {last}" if first else last
