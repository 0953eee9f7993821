"""Takes the choice away from Triton's autotuner, so that each configuration can be audited."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from ampcheck._triton import Function
from ampcheck._triton.launches import Launches

# What the autotuner takes to mean that a configuration is not for this launch.
_UNFIT = CompileTimeAssertionFailure, OutOfResources, PTXASError


@dataclass(frozen=True)
class Autotuning:
    """Launches autotuned kernels, during one call of the user's function."""

    run: Function  # Triton's own
    launches: Launches
    tuned: dict[Any, set[Any]]  # by autotuner, the keys that it has had its trial for
    # On the CPU, what a trial runs under. None on a GPU, where the autotuner can time them itself.
    trial: Callable[[], contextlib.AbstractContextManager[None]] | None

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
        if not self.trial:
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
            stand_in.prune_configs, stand_in.do_bench = lambda _: [config], self._try_once
        found = self.run(stand_in, *args, **kwargs)
        tuned.update(stand_in.cache)
        tuner.best_config = config  # the launcher may go on to read it
        return found

    def _try_once(self, launch: Callable[[], None], quantiles: Any) -> list[float]:
        assert self.trial
        with self.trial():
            launch()
        return [0.0] * len(quantiles)


def _words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={getattr(x, '__name__', x)}" for name, x in settings.items())
