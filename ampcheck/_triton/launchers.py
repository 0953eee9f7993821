"""Puts our launchers in the place of Triton's, while the user's function runs."""

import ast
import contextlib
import copy
import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, JITFunction
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction

from ampcheck._triton import Function, Launches

# What the autotuner takes to mean that a configuration is not for this launch.
_UNFIT = CompileTimeAssertionFailure, OutOfResources, PTXASError
AUTOTUNE = Autotuner.run  # under `emulate`, ours has its place when an audit begins
_PYTORCH = torch.__path__[0] + os.sep


@contextlib.contextmanager
def replaced_launchers(
    launches: Launches, tuned: dict[Any, set[Any]], lowering: Any
) -> Iterator[None]:
    """A context in which kernels are interpreted through `lowering`, or compiled if it is None."""
    launch = lowering.launch if lowering else functools.partial(_compiled, JITFunction.run)
    tuning = Autotuning(AUTOTUNE, launches, tuned, is_interpreted=bool(lowering))
    launches.spent = 0.0
    with contextlib.ExitStack() as stack:
        if lowering and not lowering.has_device:
            stack.enter_context(_passing_for_cuda())
        if lowering:
            stack.enter_context(launched_by(InterpretedFunction, launch, launches))
        stack.enter_context(launched_by(JITFunction, launch, launches))
        stack.enter_context(launched_by(Autotuner, tuning.launch))
        yield
    if launches.refusal:
        raise launches.refusal


def launched_by(kind: type, launch: Function, *first: Any) -> Any:
    return patch.object(kind, "run", lambda *args, **kwargs: launch(*first, *args, **kwargs))


def _compiled(run: Function, launches: Launches, /, *args: Any, **kwargs: Any) -> Any:
    launches.interpreted = False
    return run(*args, **kwargs)


@dataclass(frozen=True)
class Autotuning:
    """Takes the choice away from Triton's autotuner, so that each configuration can be audited."""

    run: Function  # Triton's own
    launches: Launches
    tuned: dict[Any, set[Any]]  # by autotuner, the keys that it has had its trial for
    is_interpreted: bool  # on a GPU, the autotuner can time its configurations itself

    def launch(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return self.run(tuner, *args, **kwargs)
        choices = self._choices(tuner, args, kwargs)
        names, configs = list(choices), list(choices.values())
        known = self.launches.configurations
        if len(names) > max(len(known.get(tuner.base_fn.__name__, ())), 1):
            known[tuner.base_fn.__name__] = names
        first = self.launches.tuning % len(configs)
        *earlier, last = configs[first:] + configs[:first]
        for config in earlier:
            with contextlib.suppress(*_UNFIT):
                return self._launch_with(config, tuner, args, kwargs)
        return self._launch_with(last, tuner, args, kwargs)

    def _choices(self, tuner: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        """The configurations by their words. None leaves the choice to the autotuner."""
        pruner = copy.copy(tuner)
        pruner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = pruner.prune_configs(kwargs)
        if not self.is_interpreted:
            return {"as tuned": None} | {_words(each.all_kwargs()): each for each in configs}
        # Warps and stages are not in the IR, unless the kernel takes them as parameters.
        found: dict[str, Any] = {}
        for each in configs:
            given = {k: x for k, x in each.all_kwargs().items() if k in tuner.arg_names}
            hook = {"pre_hook": each.pre_hook} if each.pre_hook != configs[0].pre_hook else {}
            found.setdefault(_words(given | hook), each)
        return found

    def _launch_with(self, config: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
        """Launches through a copy, so that the user's autotuner remembers no choice of ours."""
        if config is None:
            return self.run(tuner, *args, **kwargs)
        stand_in, tuned = copy.copy(tuner), self.tuned.setdefault(tuner, set())
        stand_in.cache, stand_in.cache_results = dict.fromkeys(tuned, config), False
        if self.launches.tuning:
            stand_in.configs = [config]
        else:
            # As on a GPU, a new key gets a trial first, which shows a missing `reset_to_zero`.
            # From Triton 3.8 on, a configuration gets none unless it has a rival.
            stand_in.prune_configs, stand_in.do_bench = lambda _: [config] * 2, self._try_once
        found = self.run(stand_in, *args, **kwargs)
        tuned.update(stand_in.cache)
        tuner.best_config = config  # the launcher may go on to read it
        return found

    def _try_once(self, launch: Callable[[], None], quantiles: Any) -> list[float]:
        spent = self.launches.spent
        launch()
        self.launches.spent = spent  # a trial must not get a case skipped
        return [0.0] * len(quantiles)


def _words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={getattr(x, '__name__', x)}" for name, x in settings.items())


@contextlib.contextmanager
def _passing_for_cuda() -> Iterator[None]:
    """Lets tensors past `assert x.is_cuda` and `with torch.cuda.device(x.device)`.

    Anywhere else `is_cuda` stays false, since what follows it may need a real device.
    """
    is_cuda, device = torch.Tensor.is_cuda, torch.cuda.device.__init__

    def claims_cuda(tensor: Any) -> bool:
        caller = sys._getframe(1)
        demanded = _lines_that_demand_cuda(caller.f_code.co_filename)
        return bool(is_cuda.__get__(tensor) or caller.f_lineno in demanded)

    def on_device(context: Any, given: Any = None, **named: Any) -> None:
        given = named.get("device", given)
        device(context, -1 if str(given) in ("cpu", "None") else given)  # -1 selects none

    with (
        patch.object(torch.Tensor, "is_cuda", property(claims_cuda)),
        patch.object(torch.cuda.device, "__init__", on_device),
    ):
        yield


@functools.cache
def _lines_that_demand_cuda(file: str) -> frozenset[int]:
    """The lines with `assert x.is_cuda` or `if not x.is_cuda: raise`, if the file names Triton."""
    source, lines = "".join(linecache.getlines(file)), set[int]()
    if "triton" not in source.lower() or file.startswith(_PYTORCH):
        return frozenset()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assert | ast.If):
            is_negated = "not " in ast.unparse(node.test).partition("is_cuda")[0]
            raises = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
            if raises if is_negated else isinstance(node, ast.Assert):
                lines |= {*range(node.test.lineno, (node.test.end_lineno or 0) + 1)}
    return frozenset(lines)
