"""The pytest plugin. It loads in every pytest run, so it only adds options and finds the suite when asked to."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest

from vitspec import SUITE
from vitspec.config.settings import ALL_OPTIONS, PYTEST_ORDER, in_order

HOOKS = "vitspec.suite.hooks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vitspec", "vitspec: pytest conformance --impl mypkg.vit")
    for option in in_order(ALL_OPTIONS.values(), PYTEST_ORDER):
        if option.help is None:
            continue
        flag_type = option.kind.flag_type
        if flag_type is bool:
            group.addoption(option.pytest_flag, action="store_true", default=None, help=option.help)
        elif flag_type is list:
            group.addoption(option.pytest_flag, action="append", metavar=option.metavar, help=option.help)
        else:
            group.addoption(option.pytest_flag, type=flag_type, metavar=option.metavar, help=option.help)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Point `conformance` at the installed suite and `--impl` at `--vit-impl`, unless they are the user's own."""
    known, folder = early_config.known_args_namespace, early_config.invocation_params.dir
    named = {path for path in known.file_or_dir if _names_suite(path)}
    if not named:
        yield
        typed = any(str(argument).startswith("--vit-impl") for argument in early_config.invocation_params.args)
        if typed and not early_config.pluginmanager.has_plugin(HOOKS):  # else the repo's tests would pass in its place
            raise pytest.UsageError("--vit-impl needs the suite to be named: pytest conformance --vit-impl mypkg.vit")
        return

    local = folder / "conformance"
    if not local.exists() or local.resolve() == SUITE:
        _redirect(early_config, args, named)
        # So far the values of --impl were taken for test paths. The repo's conftests still load, as its addopts
        # may need them.
        known.file_or_dir = [str(folder), *parser.parse_known_args(args).file_or_dir]
        return (yield)

    # The repo has a conformance/ of its own, and only its conftests can tell whether it has an --impl too.
    yield
    if known.vit_impl or any(map(_is_impl, parser.parse_known_and_unknown_args(args)[1])):
        _redirect(early_config, args, named)


def _names_suite(path: str) -> bool:
    return Path(path).parts[:1] == ("conformance",) or Path(path).is_relative_to(SUITE)


def _is_impl(argument: str) -> bool:
    return argument.partition("=")[0] == "--impl"


def _redirect(config: pytest.Config, args: list[str], named: set[str]) -> None:
    from vitspec.guarding.made import one_run

    for index, argument in enumerate(args):
        if _is_impl(argument):
            args[index] = argument.replace("--impl", "--vit-impl", 1)
        elif argument in named:
            path, separator, test = argument.partition("::")
            args[index] = f"{SUITE.parent / path}{separator}{test}"
    config.pluginmanager.import_plugin(HOOKS)
    run = ExitStack()
    run.enter_context(one_run())  # before xdist starts its workers, which then share it
    config.add_cleanup(run.close)
