"""`explain` on the second set of faulty kernels, by the method of docs/explain.md."""

import re

import pytest
from cause_labels import label_of
from causes import held_out_causes
from helpers import ROOT


@pytest.mark.slow
def test_causes_are_named_as_often_as_published():
    """One test for all, since the kernels that vary draw from one counter of launches."""
    found = [(name, label, label_of(causes)) for name, label, causes in held_out_causes(seed=0)]
    missed = {name: named for name, label, named in found if named != label}
    assert list(missed) == ["rms_norm_rounded_before_weight"], missed

    page = (ROOT / "docs/explain.md").read_text(encoding="utf-8")
    (published,) = re.findall(r"^\| \*\*All\*\* \|.+\| \*\*(\d+ of \d+)\*\* \|$", page, re.M)
    assert published == f"{len(found) - len(missed)} of {len(found)}"
