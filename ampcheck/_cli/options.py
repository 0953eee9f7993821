"""The options that several commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ampcheck._spec import limits

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """An option's callback, from a function of its value that may raise ValueError."""

    def callback(_: Any, __: Any, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def together(*options: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda f, option: option(f), options[::-1], command)


def number(flag: str, bounds: tuple[int, int | None], text: str, default: Any = None) -> Decorator:
    text += "" if default is None else f" Default: {default}"
    return click.option(flag, type=click.IntRange(*bounds), default=default, metavar="N", help=text)


def repeatable(kind: str, metavar: str, text: str) -> Decorator:
    @parsed_by
    def parse(texts: tuple[str, ...]) -> list[str]:
        from ampcheck._audit.selection import names_of

        return names_of(kind, texts)

    flags = f"--{kind}", f"{kind}s"
    return click.option(*flags, multiple=True, metavar=metavar, callback=parse, help=text)


def _seconds(_: Any, __: Any, value: float) -> float:
    if not 0 < value <= 1e6:
        raise click.BadParameter("must be more than 0 and at most 1e6 seconds")
    return value


@parsed_by
def _properties(texts: tuple[str, ...]) -> tuple[str, ...]:
    from ampcheck._results.properties import property_names

    return property_names(texts)


@parsed_by
def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r" *([0-9]{1,4}) */ *([0-9]{1,4}) *", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError("write I/N with I from 1 to N, as in 1/4")
    return int(found[1]), int(found[2])


FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
FILE_OR_STDOUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)

names = click.argument("names", nargs=-1, metavar="[OP | SPEC.yaml | DIR]...")
dtypes = repeatable(
    "dtype",
    "DTYPE",
    "fp16, bf16, fp32, tf32 or an fp8 or fp4 format; repeatable. Default: the spec's.",
)
places = repeatable(
    "place", "PLACE", "cpu, cuda, cuda:N or emulated; repeatable. Default: the spec's."
)
backends = repeatable(
    "backend",
    "NAME",
    "builtin (default), numpy, cupy, torch, triton, torchao, jax, jax-jit, paddle or onnxruntime; "
    "repeatable.",
)
specs_dir = click.option(
    "--specs",
    "specs_dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Look here before the bundled specs. Default: ./specs",
)
max_elements = number(
    "--max-elements", (1, 2**48), "The largest tensor a spec may ask for.", limits.ELEMENTS
)
timeout = click.option(
    "--timeout",
    default=limits.SECONDS,
    metavar="SECONDS",
    callback=_seconds,
    help=f"How long one kernel call may take. Default: {limits.SECONDS:g}",
)
kernel = click.option(
    "--kernel", metavar="FILE.py:FUNC", help="Audit this in place of the backend's op."
)
strict = click.option("--strict", is_flag=True, help="Exit 1 on warn and unsupported too.")
require = click.option(
    "--require",
    multiple=True,
    metavar="PROPERTY",
    callback=_properties,
    help="Fail unless the kernel is deterministic, or batch_invariant; repeatable.",
)
jobs = number(
    "--jobs", (1, 256), "Processes to share the work among. Default: 1, or more for a long run."
)
threads = number(
    "--threads",
    (0, 1024),
    "CPU threads for a kernel; 0 leaves it to the library. Default: 1, or 0 for --kernel.",
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
cases = click.option("--case", "cases", multiple=True, metavar="GLOB", help="Only these cases.")
seed = click.option("--seed", type=int, default=0, metavar="N", help="Seeds the inputs. Default: 0")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Replace a module-level number or shape, such as batch_size; repeatable.",
)
json_path = click.option(
    "--json", "json_path", type=FILE_OR_STDOUT, help="Save the results; - is standard output."
)
kernel_grad = click.option(
    "--kernel-grad", metavar="FILE.py:FUNC", help="Its backward, in place of autodiff."
)
shard = click.option(
    "--shard", metavar="I/N", callback=_shard, help="Run the Ith of N parts, from 1."
)

specs = together(names, specs_dir, max_elements)
targets = together(dtypes, places, backends, kernel)
execution = together(jobs, threads, scheduler, timeout)
# One for each field of a Selection but its names.
selection = together(targets, kernel_grad, require, cases, seed, specs_dir, execution, max_elements)
audit = together(names, selection, shard, strict, json_path)
script_arguments = together(
    click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]"),
)
