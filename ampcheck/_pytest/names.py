"""What a baseline calls a test, or another place that makes calls. No line number is part of it."""

import hashlib
import re
from typing import Any

import pytest

from ampcheck._errors import printable

_LONGEST = 400  # a key in YAML has at most 1,024 characters


def name_of(node: Any) -> str:
    """Its id, without the group that xdist may append to that."""
    parent: Any = node.parent
    name = f"{parent.nodeid}::{node.name}" if isinstance(node, pytest.Item) else str(node.nodeid)
    if len(name := printable(name).replace("\n", r"\n")) <= _LONGEST:
        return name
    return f"{name[:_LONGEST]}...{hashlib.sha256(name.encode()).hexdigest()[:8]}]"


def name_of_fixture(fixturedef: Any, request: Any) -> str:
    number = f" {request.param_index}" if hasattr(request, "param") else ""
    return f"{name_of(request.node) or '.'} (fixture {fixturedef.argname}{number})"


def file_of(name: str) -> str:
    return re.split(r"::| \((?:import|fixture )", name)[0]
