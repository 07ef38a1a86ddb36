"""The pytest plugin. It loads in every pytest run, so it only adds options and finds the suite when asked to."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest

from vitspec import SUITE

HOOKS = "vitspec.suite.hooks"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vitspec", "vitspec: pytest conformance --impl mypkg.vit").addoption
    add("--vit-impl", action="append", metavar="IMPL", help="A model to check (repeatable); also spelled --impl.")
    add("--vit-arg", action="append", metavar="KEY=VALUE", help="A fixed constructor or config argument (repeatable).")
    add("--vit-call-arg", action="append", metavar="KEY=VALUE", help="A further argument of forward (repeatable).")
    add("--vit-call", metavar="FILE.py:FUNCTION", help="A function(model, images) that makes the call.")
    add("--vit-accept", action="append", metavar="PATH=REASON", help="Vouch for an opaque part (repeatable).")
    add("--vit-weights", metavar="FILE", help="Also run the model, at its own size, on this checkpoint.")
    add("--vit-weights-key", metavar="KEY", help="Which of several sets of weights in it to take.")
    add("--vit-like", metavar="IMPL", help="Fail a model whose architecture is not this one's.")
    add("--vit-json", metavar="FILE", help="Write the results as JSON.")
    add("--vit-html", metavar="FILE", help="Write the results as one self-contained page.")
    add("--vit-html-dir", metavar="DIR", help="Write an index, and a page for each model.")
    add("--vit-examples", type=int, metavar="N", help="How many distinct sizes to draw.")
    add("--vit-seed", type=int, metavar="N", help="The seed of every draw.")
    add("--vit-device", metavar="DEVICE", help="Where the paths and precision clauses run, such as cuda.")
    add("--vit-strict", action="store_true", default=None, help="Fail on warnings and on waivers no longer needed.")
    add("--vit-options", action="store_true", default=None, help="Also check each flag or choice, changed in turn.")
    add("--vit-input", metavar="C,H,W", help="The shape of one image, clip or signal, where it cannot be worked out.")
    add("--vit-time-limit", type=float, metavar="SECONDS", help="For one import, construction or forward pass.")
    add("--vit-memory-limit", type=float, metavar="GB", help="Refuse or stop a model that needs more.")
    add("--vit-in-process", action="store_true", default=None, help="Run the models in pytest's own process.")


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
