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
from vitspec.config.options import check_weights, from_command_line
from vitspec.config.plan import Plan
from vitspec.config.project import load_project
from vitspec.errors import VitspecError
from vitspec.suite.nodes import RUN, ClauseItem, Family, Run
from vitspec.suite.reporter import OWED, Reporter, attach
from vitspec.suite.selection import owed_clauses
from vitspec.workers.collector import importing_for_good, whole_process

REPORTER = pytest.StashKey[Reporter]()
# A replay names the seed itself.
_VALUED = ("examples", "device", "input", "call", "time-limit", "memory-limit", "weights", "weights-key", "like")
_FLAGS = ("strict", "options", "in-process")
_LISTINGS = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """A conftest can end a run with exit code 0 before there is a session to account for."""
    is_all = all(Path(path.partition("::")[0]).is_relative_to(SUITE) for path in config.args)
    with whole_process() if is_all else nullcontext():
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
        run = config.stash[RUN] = Run(_plan(config), _replay_flags(config))
        if _judges(config):
            config.stash[REPORTER] = Reporter(config, run)
            config.pluginmanager.register(config.stash[REPORTER])
    except VitspecError as error:
        raise pytest.UsageError(str(error)) from None


def _judges(config: pytest.Config) -> bool:
    """Whether this process answers for the verdicts: it is no worker of xdist's, and was not asked only for a list."""
    return not (hasattr(config, "workerinput") or any(getattr(config.option, name, None) for name in _LISTINGS))


def _plan(config: pytest.Config) -> Plan:
    project = load_project()
    given = {key: config.getoption(f"--vit-{key}") for key in (*_VALUED, *_FLAGS, "seed", "accept", "call-arg")}
    if getattr(config.option, "usepdb", False) or getattr(config.option, "trace", False):
        given["in-process"] = True  # a debugger needs the terminal
    own_repo = ["vitspec"] if project.root.resolve() == SUITE.parent else []
    impls = config.option.vit_impl or project.implementations or own_repo
    plan = Plan(project, impls, from_command_line(config.option.vit_arg, given), read_lock(project.lock_path))
    for settings in map(plan.settings, impls):
        check_weights(settings.weights, settings.weights_key)
    return plan


def _replay_flags(config: pytest.Config) -> list[str]:
    given = {key: config.getoption(f"--vit-{key}") for key in _VALUED}
    return [
        *(f"--vit-arg={assignment}" for assignment in config.option.vit_arg or ()),
        *(f"--vit-call-arg={assignment}" for assignment in config.option.vit_call_arg or ()),
        *(f"--vit-accept={entry}" for entry in config.option.vit_accept or ()),
        *(f"--vit-{key}={value}" for key, value in given.items() if value is not None),
        *(f"--vit-{key}" for key in _FLAGS if config.getoption(f"--vit-{key}")),
    ]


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
    if not any(isinstance(item, ClauseItem) for item in items):
        return
    models = {job.impl: index for index, job in enumerate(config.stash[RUN].jobs)}
    clauses = {id: index for index, id in enumerate(CLAUSES)}
    items.sort(
        key=lambda item: (models[item.job.impl], clauses[item.clause]) if isinstance(item, ClauseItem) else (-1, 0)
    )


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
