"""`check`, `describe` and `lock`."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from vitspec import SUITE
from vitspec.cli.common import BAD_SETUP, FAILED, IMPL_HELP, plain_errors, show
from vitspec.compat import NO_PLUGIN_AUTOLOAD
from vitspec.config.lock import Lock, changes, entry_for, read_lock, update_lock
from vitspec.config.options import GivenFlags, as_pytest_flags, from_command_line
from vitspec.config.plan import Job, RunPlan
from vitspec.config.project import load_project
from vitspec.config.settings import IMPLEMENTATIONS
from vitspec.errors import VitspecError
from vitspec.reporting.description import Description
from vitspec.reporting.terminal import plain
from vitspec.results import Facts
from vitspec.workers.progress import showing

if TYPE_CHECKING:
    from vitspec.judging.run import SuiteRun

Answer = TypeVar("Answer")
Impls = Annotated[list[str] | None, Argument(metavar="IMPL", help=f"{IMPL_HELP} By default, those in [tool.vitspec].")]
# The flags of `check` that are pytest's own, each with the option that it follows in --help.
PYTEST_FLAGS_LISTED_AFTER = {"junit": "html", "select": "strict", "workers": "strict", "verbose": "options"}


def check(
    given: GivenFlags,
    impls: Impls = None,
    junit: Annotated[str | None, Option("--junit-xml", metavar="FILE", help="Write JUnit XML.")] = None,
    select: Annotated[str | None, Option("-k", metavar="EXPRESSION", help="Only these clauses, as in pytest.")] = None,
    workers: Annotated[str | None, Option("-n", metavar="N", help="Check N models at a time (pytest-xdist).")] = None,
    verbose: Annotated[
        bool, Option("-v", "--verbose", help="List each clause, and give every warning in full.")
    ] = False,
) -> None:
    """Run the conformance suite, apart from the repo's own pytest setup.

    Exits 0 if every model passes, 1 if one does not, and 4 if an option, pyproject.toml or the lock file is wrong.
    """
    flags = as_pytest_flags({**given, IMPLEMENTATIONS.flag: impls})
    plugins = []
    if junit is not None:
        flags.append(f"--junit-xml={junit}")
    if workers is not None:
        with plain_errors(BAD_SETUP):
            if find_spec("xdist") is None:
                raise VitspecError("-n needs pytest-xdist. Install it with `pip install pytest-xdist`.")
        flags.append(f"--numprocesses={workers}")
        plugins.append("xdist.plugin")
    if verbose:
        flags.append("--verbosity=1")
    if select:
        flags += ["-k", select]
    raise typer.Exit(_run_suite(flags, plugins))


def describe(given: GivenFlags, impl: Annotated[str, Argument(metavar="IMPL", help=IMPL_HELP)]) -> None:
    """Show a model's architecture, stages, parameter roles and findings.

    This is a look at one size, not a verdict: it exits 0 unless the model cannot be loaded.
    """
    with plain_errors(BAD_SETUP):
        plan = RunPlan(load_project(), [impl], from_command_line(None, given), lock={})
    with plain_errors(FAILED):
        for job in _jobs(plan):
            result = examined(job, methodcaller("describe"))
            if result.error is not None:
                raise VitspecError(result.error)
            show(Description(result))


def lock(given: GivenFlags, impls: Impls = None) -> None:
    """Record architectures in vitspec.lock, so that `check` fails when one changes.

    Other entries are kept. If a model cannot be recovered, nothing is written.
    """
    with plain_errors(BAD_SETUP):
        project = load_project()
        before = read_lock(project.lock_path)
        plan = RunPlan(project, impls or project.implementations, from_command_line(None, given), lock={})
    fresh, notes = {}, []
    for job in _jobs(plan):
        with plain_errors(FAILED, f"Cannot lock {job.impl}, so nothing was written. "):
            fresh[project.name(job.impl)], caveats = examined(job, _fingerprint_and_caveats)
        notes += [f"Note: {caveat}" for caveat in caveats]
    with plain_errors(BAD_SETUP):
        update_lock(project.lock_path, fresh)
    show(plain("\n".join([*notes, *_lock_news(before, fresh), f"Wrote {project.lock_path}"])))


def _fingerprint_and_caveats(run: "SuiteRun") -> tuple[Facts, tuple[str, ...]]:
    return run.fingerprint(), run.cases.implementation.caveats


def _jobs(plan: RunPlan) -> list[Job]:
    from vitspec.implementations.finding.names import expand

    return plan.jobs(expand)


def examined(job: Job, question: Callable[["SuiteRun"], Answer]) -> Answer:
    """Put a question to the run of one model, in that model's worker."""
    if job.error is not None:
        raise VitspecError(job.error)
    with showing(job.impl, "loading torch"):
        from vitspec.judging.run import SuiteRun
        from vitspec.workers.hosting import hosted

        with hosted(SuiteRun(job.impl, job.settings), job.impl, job.settings) as worker:
            return worker.call(question)


def _lock_news(before: Lock, fresh: Lock) -> list[str]:
    """Say of each fresh entry whether it is new, unchanged or changed, and how."""
    lines = []
    for name, facts in fresh.items():
        entry = entry_for(name, before)
        if not entry:
            lines.append(f"{name}: locked")
            continue
        changed = changes(before[entry], facts)
        lines.append(f"{name}: changed" if changed else f"{name}: unchanged")
        lines += [f"  {change}" for change in changed]
    return lines


def _run_suite(flags: list[str], plugins: list[str]) -> int:
    """Run pytest without the repo's addopts, conftests or plugins."""
    import pytest

    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    os.environ[NO_PLUGIN_AUTOLOAD] = "1"
    isolation = [
        f"--config-file={Path(__file__).parents[1] / 'suite' / 'pytest.ini'}",
        f"--rootdir={Path.cwd()}",
        "--noconftest",
    ]
    for plugin in ("no:cacheprovider", "vitspec.plugin", *plugins):
        isolation.append(f"-p{plugin}")
    return int(pytest.main([str(SUITE), *isolation, "--assert=plain", "--quiet", *flags]))
