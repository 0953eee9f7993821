import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path

import pytest

from ampcheck._audit.plan import plan
from ampcheck._audit.selection import Selection
from ampcheck._capture import folder
from ampcheck._capture.record import Options, Record
from ampcheck._capture.specs import spec_texts


@dataclass
class Found:
    record: Record
    folder: Path

    @property
    def checks(self):
        return plan(Selection([str(self.folder)]))

    @property
    def cases(self):
        return [check.case for check in self.checks]


@pytest.fixture
def capturing(tmp_path):
    """Captures a `with` block in this process, and writes its specs."""
    numbers = itertools.count()

    @contextlib.contextmanager
    def block(**options):
        from ampcheck._capture.recorder import watching

        found = Found(Record(), tmp_path / f"captured{next(numbers)}")
        limits = {"tensor_bytes": 2**20, "disk_bytes": 2**24, "max_elements": 2**27}
        with watching(found.record, Options(**limits | options)):
            yield found
        folder.write(found.folder, spec_texts(found.record), found.record.files, overwrite=False)

    return block
