"""The pytest plugin's entry point. Every pytest run imports it, so it imports only pytest."""

import pytest

_FOR_SPECS = ("backend", "dtype", "place", "require", "seed", "strict")
_FOR_ALL = ("baseline", "update_baseline", "json", "html")
_TOLERANCES = "--ampcheck-tolerances"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ampcheck")
    group.addoption("--ampcheck-baseline", metavar="FILE", help="fail only on what is new or worse")
    text = "record the run's findings in --ampcheck-baseline"
    group.addoption("--ampcheck-update-baseline", action="store_true", help=text)
    group.addoption("--ampcheck-json", metavar="FILE", help="write the results of every call")
    group.addoption("--ampcheck-html", metavar="FILE", help="write them as one HTML page")
    text = "report how loose the suite's own closeness assertions are; =FILE also writes JSON"
    group.addoption(_TOLERANCES, nargs="?", const="", metavar="FILE", help=text)
    group.addoption("--ampcheck", action="store_true", help="collect ampcheck specs as tests")
    for kind in ("backend", "dtype", "place", "require"):
        text = f"for specs, as `ampcheck run --{kind}`; repeatable"
        group.addoption(f"--ampcheck-{kind}", action="append", default=[], help=text)
    group.addoption("--ampcheck-seed", type=int, default=0, help="seeds the inputs of specs")
    text = "fail specs on warn and unsupported"
    group.addoption("--ampcheck-strict", action="store_true", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    known = early_config.known_args_namespace
    if _TOLERANCES in args:  # the next word is a path of tests, and not the report's
        known.file_or_dir += [known.ampcheck_tolerances] if known.ampcheck_tolerances else []
        args[:] = [f"{each}=" if each == _TOLERANCES else each for each in args]
    if known.ampcheck_tolerances is not None:
        from ampcheck._pytest.tolerances import TolerancePlugin

        # Now, since a conftest.py may import the assertions by name.
        early_config.pluginmanager.register(TolerancePlugin(early_config))


def pytest_configure(config: pytest.Config) -> None:
    # `pytest.main` also takes paths.
    given = [str(each).partition("=")[0] for each in config.invocation_params.args]
    # The command line may override `addopts`, but not itself.
    for name in ("baseline", "json", "html", "seed", "tolerances"):
        if given.count(option := f"--ampcheck-{name}") > 1:
            raise pytest.UsageError(f"{option} takes one value, and is given more than once")
    for name in ("baseline", "json", "html"):
        if config.getoption(f"ampcheck_{name}") == "":  # as from a variable that is not set
            raise pytest.UsageError(f"--ampcheck-{name} needs a file's name")
    for option in (f"--ampcheck-{name}" for name in _FOR_SPECS):
        if option in given and not config.getoption("ampcheck"):
            raise pytest.UsageError(f"{option} is for specs, and does nothing without --ampcheck")
    baseline, updates, results = None, False, []
    if any(config.getoption(f"ampcheck_{name}") for name in _FOR_ALL):
        from ampcheck._pytest.calls import CallPlugin
        from ampcheck._pytest.seeds import SeedPlugin
        from ampcheck._pytest.session import SessionPlugin

        config.pluginmanager.register(session := SessionPlugin(config))
        baseline, updates, results = session.baseline, session.updates, session.of_specs
        config.pluginmanager.register(CallPlugin(config, baseline, updates))
        config.pluginmanager.register(SeedPlugin(baseline, updates))
    if config.getoption("ampcheck"):
        from ampcheck._pytest.specs import SpecPlugin

        config.pluginmanager.register(SpecPlugin(config, baseline, updates, results))
