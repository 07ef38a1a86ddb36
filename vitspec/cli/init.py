"""`init`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller
from textwrap import indent
from typing import Annotated

import typer
from typer import Option

from vitspec.cli.common import BAD_SETUP, FAILED, MemoryLimit, TimeLimit, plain_errors, show
from vitspec.cli.gate import examined
from vitspec.config.lock import Lock, entry_for
from vitspec.config.options import from_command_line
from vitspec.config.plan import Job
from vitspec.config.project import Project, load_project
from vitspec.errors import VitspecError, one_line
from vitspec.guarding.watch import Stopped
from vitspec.reporting.narrative import reason
from vitspec.reporting.terminal import plain
from vitspec.results import Result
from vitspec.workers.collector import importing_for_good


def init(
    workflow: Annotated[
        bool | None,
        Option("--workflow/--no-workflow", help="Write the GitHub workflow too. By default, ask on a terminal."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be imported, and stop.")] = False,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
) -> None:
    """Find the repo's ViTs, try each, and list them under [tool.vitspec] in pyproject.toml.

    It reads the files to choose candidates, and imports only those, with no connection allowed. Nothing that is
    already set is changed. Exits 0 if the repo then has a model to gate, 1 if it has none, and 4 if pyproject.toml is
    wrong.
    """
    with plain_errors(BAD_SETUP):
        project = load_project()
        options = from_command_line(None, {"time-limit": time_limit, "memory-limit": memory_limit})
    with importing_for_good():  # the collector would go through all of torch again for every few files
        from vitspec.onboarding.survey import candidates

        everything = candidates(project.root)
    listed: Lock = {impl: {} for impl in project.table.get("implementations", ())}
    found = [candidate for candidate in everything if entry_for(candidate.impl, listed) is None]
    unreached = {candidate.impl: candidate.obstacle for candidate in found if candidate.obstacle}
    impls = [candidate.impl for candidate in found if not candidate.obstacle]
    _tell("These look like ViTs, and will be imported:" if impls else "No further class looks like a ViT.", impls)
    reached = []
    project.make_importable()
    pending = [] if dry_run else [candidate for candidate in found if not candidate.obstacle]
    tried = set()
    while pending:
        candidate = pending.pop(0)
        if (impl := candidate.impl) in tried or entry_for(impl, listed) is not None:
            continue
        tried.add(impl)
        typed = project.as_typed(impl)
        try:
            result = _tried(Job(typed, replace(project.settings(typed, options), offline=True)))
        except Stopped as stop:
            unreached[impl] = str(stop)
            if stop.connects:  # it may fetch a teacher or a text model, and hold a ViT that needs neither
                unreached[impl] += " List it yourself, if that is what you want."
                pending = [*candidate.inner, *pending]
            continue
        if obstacle := _obstacle(result):
            unreached[impl] = obstacle
        elif not result.summary.is_layer:
            reached.append(impl)
            cause = "" if result.verdict == "pass" else f" ({reason(result)})"
            _tell(f"{impl}: {result.verdict} at one size{cause}")
    for impl, why in unreached.items():
        _tell(f"Not reached: {impl}", [why])
    if not dry_run:
        with plain_errors(BAD_SETUP):
            _write(project, reached, workflow)


def _tried(job: Job) -> Result:
    try:
        return examined(job, methodcaller("describe"))
    except Stopped:
        raise
    except VitspecError as error:
        return Result(job.impl, error=str(error))
    except Exception as error:  # a fault of vitspec's own must not cost the repo its other models
        return Result(job.impl, error=f"vitspec itself failed on this model, with {one_line(error)}")


def _obstacle(result: Result) -> str | None:
    has_attention = any(part.kind == "attention" for part in result.summary.parts)
    if result.error is None and result.verdict == "unverified" and not has_attention:
        return "It runs, but no attention was found in it."
    return result.error


def _write(project: Project, reached: Sequence[str], workflow: bool | None) -> None:
    from vitspec.onboarding.gate_files import add_implementations, workflow_path, write_workflow

    path, is_set = project.root / "pyproject.toml", "implementations" in project.table
    if is_set:
        more = " To gate these too, add them to the list:" * bool(reached)
        _tell(f"{path} has its implementations already, and was left as it is.{more}", reached)
    elif reached:
        add_implementations(path, reached)
        _tell(f"Wrote [tool.vitspec] in {path}. Run `vitspec check` to gate it.")
    if not (project.implementations if is_set else reached):
        _tell("There is no model to gate, so nothing was written. Try one by name: vitspec check path/to/vit.py")
        raise typer.Exit(FAILED)
    target = workflow_path(project.root)
    shown = os.path.relpath(target).replace(os.sep, "/")
    if os.path.lexists(target):
        _tell(f"{shown} is there already, and was left as it is.")
    elif workflow or (workflow is None and sys.stdin.isatty() and typer.confirm(f"Write {shown}?")):
        has_source = write_workflow(project.root)
        todo = "" if has_source else " Set its VITSPEC_SOURCE to the git URL that you got vitspec from."
        _tell(f"Wrote {shown}.{todo}")
    elif workflow is None:
        _tell(f"For GitHub Actions, `vitspec init --workflow` writes {shown}.")


def _tell(title: str, lines: Sequence[str] = ()) -> None:
    text = "\n".join([title, *(indent(line, "  ") for line in lines)])
    show(plain(text.encode(errors="backslashreplace").decode()))  # a file's name may be in any encoding
