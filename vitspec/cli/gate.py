"""`check`, `describe` and `lock`."""

import os
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from vitspec import SUITE
from vitspec.cli.common import (
    BAD_SETUP,
    FAILED,
    IMPL_HELP,
    KEY_HELP,
    Accept,
    Arguments,
    CallArguments,
    CallFunction,
    InProcess,
    Input,
    MemoryLimit,
    Seed,
    TimeLimit,
    call_options,
    common_options,
    plain_errors,
    show,
)
from vitspec.compat import NO_PLUGIN_AUTOLOAD
from vitspec.config.lock import changes, entry_for, read_lock, update_lock
from vitspec.config.options import from_command_line
from vitspec.config.plan import Job, Plan
from vitspec.config.project import load_project
from vitspec.errors import VitspecError
from vitspec.reporting.description import Description
from vitspec.reporting.terminal import plain
from vitspec.results import Facts
from vitspec.workers.progress import showing

if TYPE_CHECKING:
    from vitspec.judging.run import SuiteRun

Answer = TypeVar("Answer")
Impls = Annotated[list[str] | None, Argument(metavar="IMPL", help=f"{IMPL_HELP} By default, those in [tool.vitspec].")]


def check(
    impls: Impls = None,
    arg: Arguments = None,
    accept: Accept = None,
    json: Annotated[str | None, Option("--json", "--vit-json", metavar="FILE", help="Write JSON.")] = None,
    html: Annotated[str | None, Option("--html", "--vit-html", metavar="FILE", help="Write one HTML page.")] = None,
    junit: Annotated[str | None, Option("--junit-xml", metavar="FILE", help="Write JUnit XML.")] = None,
    strict: Annotated[bool, Option("--strict", "--vit-strict", help="Fail on warnings and unused waivers.")] = False,
    select: Annotated[str | None, Option("-k", metavar="EXPRESSION", help="Only these clauses, as in pytest.")] = None,
    workers: Annotated[str | None, Option("-n", metavar="N", help="Check N models at a time (pytest-xdist).")] = None,
    examples: Annotated[int | None, Option("--examples", "--vit-examples", metavar="N", help="Sizes to draw.")] = None,
    device: Annotated[
        str | None, Option("--device", "--vit-device", metavar="DEVICE", help="For the paths and precision clauses.")
    ] = None,
    seed: Seed = None,
    input: Input = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    in_process: InProcess = False,
    each_option: Annotated[
        bool, Option("--options", "--vit-options", help="Also check each flag or choice, changed in turn.")
    ] = False,
    verbose: Annotated[
        bool, Option("-v", "--verbose", help="List each clause, and give every warning in full.")
    ] = False,
    call_arg: CallArguments = None,
    call: CallFunction = None,
    weights: Annotated[
        str | None, Option("--weights", "--vit-weights", metavar="FILE", help="Also run the model on this checkpoint.")
    ] = None,
    weights_key: Annotated[
        str | None, Option("--weights-key", "--vit-weights-key", metavar="KEY", help=KEY_HELP)
    ] = None,
    like: Annotated[
        str | None, Option("--like", "--vit-like", metavar="IMPL", help="Fail a model of another architecture.")
    ] = None,
    html_dir: Annotated[
        str | None, Option("--html-dir", "--vit-html-dir", metavar="DIR", help="Write an index, and a page a model.")
    ] = None,
) -> None:
    """Run the conformance suite, apart from the repo's own pytest setup.

    Exits 0 if every model passes, 1 if one does not, and 4 if an option, pyproject.toml or the lock file is wrong.
    """
    values = {
        "--vit-json": json,
        "--vit-html": html,
        "--vit-html-dir": html_dir,
        "--vit-like": like,
        "--vit-examples": examples,
        "--vit-device": device,
        "--vit-seed": seed,
        "--vit-input": input,
        "--vit-call": call,
        "--vit-weights": weights,
        "--vit-weights-key": weights_key,
        "--vit-time-limit": time_limit,
        "--vit-memory-limit": memory_limit,
        "--junit-xml": junit,
        "--numprocesses": workers,
    }
    options = [
        *(f"--vit-impl={impl}" for impl in impls or ()),
        *(f"--vit-arg={assignment}" for assignment in arg or ()),
        *(f"--vit-call-arg={assignment}" for assignment in call_arg or ()),
        *(f"--vit-accept={entry}" for entry in accept or ()),
        *(f"{flag}={value}" for flag, value in values.items() if value is not None),
        *(["--vit-strict"] if strict else []),
        *(["--vit-in-process"] if in_process else []),
        *(["--vit-options"] if each_option else []),
        *(["--verbosity=1"] if verbose else []),
        *(["-k", select] if select else []),
    ]
    with plain_errors(BAD_SETUP):
        if workers is not None and find_spec("xdist") is None:
            raise VitspecError("-n needs pytest-xdist. Install it with `pip install pytest-xdist`.")
    raise typer.Exit(_run_suite(options, plugins=[] if workers is None else ["xdist.plugin"]))


def describe(
    impl: Annotated[str, Argument(metavar="IMPL", help=IMPL_HELP)],
    arg: Arguments = None,
    accept: Accept = None,
    seed: Seed = None,
    input: Input = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    in_process: InProcess = False,
    call_arg: CallArguments = None,
    call: CallFunction = None,
) -> None:
    """Show a model's architecture, stages, parameter roles and findings.

    This is a look at one size, not a verdict: it exits 0 unless the model cannot be loaded.
    """
    given = common_options(seed, input, time_limit, memory_limit, in_process) | {"accept": accept or None}
    given |= call_options(call, call_arg)
    with plain_errors(BAD_SETUP):
        plan = Plan(load_project(), [impl], from_command_line(arg, given), lock={})
    with plain_errors(FAILED):
        for job in _jobs(plan):
            result = examined(job, methodcaller("describe"))
            if result.error is not None:
                raise VitspecError(result.error)
            show(Description(result))


def lock(
    impls: Impls = None,
    arg: Arguments = None,
    accept: Accept = None,
    input: Input = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    in_process: InProcess = False,
    call_arg: CallArguments = None,
    call: CallFunction = None,
) -> None:
    """Record architectures in vitspec.lock, so that `check` fails when one changes.

    Other entries are kept. If a model cannot be recovered, nothing is written.
    """
    given = common_options(None, input, time_limit, memory_limit, in_process) | {"accept": accept or None}
    given |= call_options(call, call_arg)
    with plain_errors(BAD_SETUP):
        project = load_project()
        before = read_lock(project.lock_path)
        plan = Plan(project, impls or project.implementations, from_command_line(arg, given), lock={})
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


def _jobs(plan: Plan) -> list[Job]:
    from vitspec.implementations.finding.registries import expand

    return plan.jobs(expand)


def examined(job: Job, question: Callable[["SuiteRun"], Answer]) -> Answer:
    if job.error is not None:
        raise VitspecError(job.error)
    with showing(job.impl, "loading torch"):
        from vitspec.judging.run import SuiteRun
        from vitspec.workers.hosting import hosted

        with hosted(SuiteRun(job.impl, job.settings), job.impl, job.settings) as worker:
            return worker.call(question)


def _lock_news(before: Mapping[str, Facts], fresh: Mapping[str, Facts]) -> Iterator[str]:
    for name, facts in fresh.items():
        entry = entry_for(name, before)
        changed = changes(before[entry], facts) if entry else []
        yield f"{name}: {'changed' if changed else 'unchanged' if entry else 'locked'}"
        yield from (f"  {change}" for change in changed)


def _run_suite(options: list[str], plugins: list[str]) -> int:
    """Run pytest without the repo's addopts, conftests or plugins."""
    import pytest

    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    os.environ[NO_PLUGIN_AUTOLOAD] = "1"
    isolation = [
        f"--config-file={Path(__file__).parents[1] / 'suite' / 'pytest.ini'}",
        f"--rootdir={Path.cwd()}",
        "--noconftest",
        *(f"-p{plugin}" for plugin in ("no:cacheprovider", "vitspec.plugin", *plugins)),
    ]
    return int(pytest.main([str(SUITE), *isolation, "--assert=plain", "--quiet", *options]))
