"""Whether a wrong result is the right one without its last terms, as if a loop ended early."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ampcheck._audit.calls import Replies
from ampcheck._audit.plan import Check
from ampcheck._formats import Array, format_of, widen
from ampcheck._judge.patterns import explains
from ampcheck._oracle.reference import Reference
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._results.wording import listed
from ampcheck._tensors import cotangent_name, is_gradient
from ampcheck._worker.messages import Answer

# Each guess costs a run of the reference, and a comparison has many variations that fail alike.
_MOST_GUESSES, _MOST_IF_VARIATION, _MOST_ELEMENTS = 24, 4, 2**18
_BLOCKS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)

Guess = tuple[str, dict[str, Array]]  # the terms in words, and the tensors without them


def missing_terms(
    check: Check, reference: Reference, replies: Replies, verdicts: Mapping[str, Verdict]
) -> list[tuple[str, Finding]]:
    """A note for the first wrong tensor that has no plainer relation to the right one."""
    for name, verdict in verdicts.items():
        failures = (x for x in verdict.ranked if x.reason.status is Status.FAIL)
        facts = next((x.facts for x in failures if "twin_rel_l2" in x.facts), None)
        if facts and not _is_plain(facts) and isinstance(reply := replies[name], Answer):
            usual = max(facts["twin_rel_l2"], reference.format_of(name).unit_roundoff / 3)
            found = terms_missing(check, reference, name, widen(reply.tensors[name]), facts, usual)
            return [(name, each) for each in found]
    return []


def terms_missing(
    check: Check,
    reference: Reference,
    tensor: str,
    got: Array,
    facts: Mapping[str, Any],
    usual: float,
) -> list[Finding]:
    """The note on values with a finding of these facts. `usual` is a sound relative error."""
    if reference.size <= _MOST_ELEMENTS and not _is_plain(facts):
        most = _MOST_IF_VARIATION if check.case.is_variation else _MOST_GUESSES
        for terms, changed in itertools.islice(_guesses(reference, tensor), most):
            if _fits(reference, tensor, changed, got, usual):
                return [Finding.of(Reason.MISSING_TERMS, terms=terms)]
    return []


def _is_plain(facts: Mapping[str, Any]) -> bool:
    return bool(facts.get("relation", {}).get("kind", "factors") != "factors")


def _guesses(reference: Reference, tensor: str) -> Iterator[Guess]:
    """The last element of each axis, longest first, and then its last partial block."""
    incoming = reference.cotangents if is_gradient(tensor) else {}
    arrays = {cotangent_name(name): x for name, x in incoming.items()} | dict(reference.inputs)
    lengths = sorted({n for x in arrays.values() for n in x.shape if n > 1}, reverse=True)
    tails = sorted({(n, n % block) for n in lengths for block in _BLOCKS if 1 < n % block < n})
    for length, count in [*((n, 1) for n in lengths), *reversed(tails)]:
        axes = [(k, at) for k, x in arrays.items() for at, n in enumerate(x.shape) if n == length]
        last = "the last index" if count == 1 else f"the last {count} indices"
        kept = np.arange(length - count)
        # A sum lacks a term if that is 0. For a softmax, the term has to go.
        for name, axis in (each for each in axes if format_of(arrays[each[0]])):
            x = np.moveaxis(zeroed := arrays[name].copy(), axis, 0)
            x[-count:] = 0
            yield f"{last} along dim {axis} of {name}", {name: zeroed}
        if len(dict(axes)) == len(axes):
            cut = {name: arrays[name].take(kept, axis) for name, axis in axes}
            yield f"{last} along {listed(f'dim {at} of {name}' for name, at in axes)}", cut


def _fits(
    reference: Reference, tensor: str, changed: Mapping[str, Array], got: Array, usual: float
) -> bool:
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it may refuse such inputs
        exact, guess = reference.tight[tensor].value, reference.on(tensor, changed)
        if is_gradient(tensor):
            values = guess.tight[tensor].value
        else:
            values = reference.outputs_for(guess.inputs)[tensor]
        # Where the result has that axis too, its own last elements are lost with the terms.
        part = tuple(map(slice, values.shape))
        kept = (values != 0) | (got[part] == 0)
        is_most = values.ndim == got.ndim and 2 * kept.sum() >= got.size
        return bool(is_most and explains(values[kept], got[part][kept], exact[part][kept], usual))
    return False
