"""The hooks that collect the suite and run it model by model."""

import sys
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from vitspec import SUITE
from vitspec.catalogue import CLAUSES
from vitspec.config.lock import read_lock
from vitspec.config.options import GivenFlags, as_pytest_flags, check_weights, from_command_line
from vitspec.config.plan import RunPlan
from vitspec.config.project import load_project
from vitspec.config.settings import IMPLEMENTATIONS, MODEL_OPTIONS, REPLAY_ORDER, in_order
from vitspec.errors import VitspecError
from vitspec.suite.ledger import owed_clauses
from vitspec.suite.nodes import RUN, ClauseItem, Family, SharedRun
from vitspec.suite.reporter import OWED, Reporter, attach
from vitspec.workers.collector import importing_for_good, whole_process

REPORTER = pytest.StashKey[Reporter]()
_LISTINGS = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Fail a run that a conftest ended with exit code 0 before there was a session to account for."""
    is_only_the_suite = all(Path(path.partition("::")[0]).is_relative_to(SUITE) for path in config.args)
    with whole_process() if is_only_the_suite else nullcontext():
        code = yield
    reporter = config.stash.get(REPORTER, None)
    if code == pytest.ExitCode.OK and _judges(config) and not (reporter and reporter.passed):
        print("ERROR: A conftest or a plugin ended the run before its models were judged.", file=sys.stderr)
        return pytest.ExitCode.TESTS_FAILED
    return code


def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    try:
        run = config.stash[RUN] = SharedRun(_plan(config), _replay_flags(config))
        if _judges(config):
            config.stash[REPORTER] = Reporter(config, run)
            config.pluginmanager.register(config.stash[REPORTER])
    except VitspecError as error:
        raise pytest.UsageError(str(error)) from None


def _judges(config: pytest.Config) -> bool:
    """Tell whether this process answers for the verdicts. A worker of xdist's does not, nor a run that only lists."""
    if hasattr(config, "workerinput"):
        return False
    return not any(getattr(config.option, name, None) for name in _LISTINGS)


def _given_flags(config: pytest.Config) -> GivenFlags:
    with_flags = [option for option in MODEL_OPTIONS.values() if option.help is not None]
    return {option.flag: config.getoption(option.pytest_flag) for option in with_flags}


def _plan(config: pytest.Config) -> RunPlan:
    project = load_project()
    command_line = from_command_line(None, _given_flags(config))
    if getattr(config.option, "usepdb", False) or getattr(config.option, "trace", False):
        command_line["in-process"] = True  # a debugger needs the terminal
    impls = config.getoption(IMPLEMENTATIONS.pytest_flag) or project.implementations
    if not impls and project.root.resolve() == SUITE.parent:
        impls = ["vitspec"]  # in vitspec's own checkout, the suite judges the reference
    plan = RunPlan(project, impls, command_line, read_lock(project.lock_path))
    for impl in impls:
        settings = plan.settings(impl)
        check_weights(settings.weights, settings.weights_key)
    return plan


def _replay_flags(config: pytest.Config) -> list[str]:
    replayed = [option for option in MODEL_OPTIONS.values() if option.is_replayed]
    return as_pytest_flags(_given_flags(config), in_order(replayed, REPLAY_ORDER))


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Dir | None:
    # As a pytest package, an installed vitspec would put site-packages before the user's own code on sys.path.
    return pytest.Dir.from_parent(parent, path=path) if path == SUITE.parent else None


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, Sequence[pytest.Collector], Sequence[pytest.Collector]]:
    """Collect the suite in the same way whatever a repo's `python_files` or `--doctest-modules` say."""
    collectors = yield
    if file_path.parent.resolve() != SUITE:
        return collectors
    return [Family.from_parent(parent, path=file_path)] if file_path.match("test_*.py") else []


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Run the repo's own tests first, and then the clauses of each model together."""
    if not any(isinstance(item, ClauseItem) for item in items):
        return
    models = {job.impl: index for index, job in enumerate(config.stash[RUN].jobs)}
    clauses = {clause: index for index, clause in enumerate(CLAUSES)}

    def rank(item: pytest.Item) -> tuple[int, int]:
        if isinstance(item, ClauseItem):
            return models[item.job.impl], clauses[item.clause]
        return -1, 0

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    with importing_for_good():
        collected = yield
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput[OWED] = owed_clauses(session)
    elif _judges(config) and not config.pluginmanager.has_plugin("dsession"):  # xdist's controller collects nothing
        config.stash[REPORTER].ledger.owed = owed_clauses(session)
    return collected


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if isinstance(item, ClauseItem) and report.when == "call":
        attach(report, item)
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    from vitspec.suite.scheduling import ModelScheduling

    return ModelScheduling(config, log)
