import importlib
import json
import sys
import textwrap
from dataclasses import dataclass

import pytest

PRELUDE = """\
import math, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)

class Norm(nn.Module):
    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)  # squares
        return x * torch.rsqrt(variance + 1e-5)  # normalises

class Net(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 32), norm or nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, x):
        return self.down(F.gelu(self.norm(self.up(x))))

x, y = torch.randn(16, 8), torch.randint(4, (16,))
"""


@dataclass
class Watched:
    code: int
    said: str
    document: dict | None
    lines: list[str]
    variables: dict

    @property
    def first(self):
        found = self.document["first_overflow"]
        return found and (found["module"], found["op"], found["pass"], found["line"])

    def line(self, text):
        """The number of the script's one line that has `text`."""
        (number,) = [at for at, line in enumerate(self.lines, 1) if text in line]
        return number

    def row(self, module, pass_):
        rows = self.document["modules"]
        (row,) = [each for each in rows if (each["module"], each["pass"]) == (module, pass_)]
        return row


def script_of(*parts, prelude=PRELUDE):
    return prelude + "\n".join(map(textwrap.dedent, parts))


@pytest.fixture
def plainly():
    """Runs a script unwatched, and returns its variables."""

    def run(*parts):
        variables = {"__name__": "plain"}
        exec(script_of(*parts), variables)
        return variables

    return run


@pytest.fixture
def ranges(cli, capfd, monkeypatch):
    """Runs the command on a script, in this process."""
    importlib.import_module("torch")  # or a script that does not would leave a hook behind

    def run(*parts, options=(), arguments=(), prelude=PRELUDE):
        text, saved = script_of(*parts, prelude=prelude), cli.folder / "ranges.json"
        saved.unlink(missing_ok=True)
        with monkeypatch.context() as undone:
            undone.setitem(sys.modules, "__main__", sys.modules["__main__"])
            undone.setattr(sys, "argv", sys.argv)
            undone.setattr(sys, "path", list(sys.path))
            script = cli.write("train.py", text)
            ran = cli("ranges", script, "--json", saved.name, *options, "--", *arguments)
            variables = vars(sys.modules["__main__"])
        said = " ".join(f"{ran.said} {capfd.readouterr().err}".split())
        document = json.loads(saved.read_text()) if saved.exists() else None
        return Watched(ran.code, said, document, text.splitlines(), variables)

    return run
