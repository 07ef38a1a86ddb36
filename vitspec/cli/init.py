"""`init`."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from vitspec.cli.common import BAD_SETUP, FAILED, plain_errors, show
from vitspec.cli.gate import examined
from vitspec.config.lock import Lock, entry_for
from vitspec.config.options import GivenFlags, from_command_line
from vitspec.config.plan import Job
from vitspec.config.project import Project, load_project
from vitspec.errors import VitspecError, one_line
from vitspec.guarding.watch import Stopped
from vitspec.reporting.narrative import reason
from vitspec.reporting.terminal import plain
from vitspec.results import Result
from vitspec.workers.collector import importing_for_good

if TYPE_CHECKING:
    from vitspec.onboarding.survey import Candidate


def init(
    given: GivenFlags,
    workflow: Annotated[
        bool | None,
        Option("--workflow/--no-workflow", help="Write the GitHub workflow too. By default, ask on a terminal."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be imported, and stop.")] = False,
) -> None:
    """Find the repo's ViTs, try each, and list them under [tool.vitspec] in pyproject.toml.

    It reads the files to choose candidates, and imports only those, with no connection allowed. Nothing that is
    already set is changed. Exits 0 if the repo then has a model to gate, 1 if it has none, and 4 if pyproject.toml is
    wrong.
    """
    with plain_errors(BAD_SETUP):
        project = load_project()
        options = from_command_line(None, given)
    with importing_for_good():  # the collector would go through all of torch again for every few files
        from vitspec.onboarding.survey import candidates

        everything = candidates(project.root)
    found = [candidate for candidate in everything if not _is_listed(candidate.impl, project)]
    readable = [candidate for candidate in found if not candidate.obstacle]
    obstacles = {candidate.impl: candidate.obstacle for candidate in found if candidate.obstacle}
    if readable:
        _tell("These look like ViTs, and will be imported:", [candidate.impl for candidate in readable])
    else:
        _tell("No further class looks like a ViT.")
    project.make_importable()
    if dry_run:
        _tell_obstacles(obstacles)
        return
    reached, more_obstacles = _try_each(readable, project, options)
    _tell_obstacles(obstacles | more_obstacles)
    with plain_errors(BAD_SETUP):
        _write_table(project, reached)
        _offer_workflow(project, workflow)


def _is_listed(impl: str, project: Project) -> bool:
    """Tell whether pyproject.toml has a model already, under any name that would share its entry in the lock."""
    listed: Lock = {name: {} for name in project.table.get("implementations", ())}
    return entry_for(impl, listed) is not None


def _try_each(
    candidates: Sequence["Candidate"], project: Project, options: Mapping[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """Check each candidate at one size. Return the models that were reached, and why each other was not."""
    reached, obstacles, tried = [], {}, set()
    pending = list(candidates)
    while pending:
        candidate = pending.pop(0)
        impl = candidate.impl
        if impl in tried or _is_listed(impl, project):
            continue
        tried.add(impl)
        typed = project.as_typed(impl)
        try:
            result = _described(Job(typed, replace(project.settings(typed, options), offline=True)))
        except Stopped as stop:
            obstacles[impl] = str(stop)
            if stop.connects:  # it may fetch a teacher or a text model, and hold a ViT that needs neither
                obstacles[impl] += " List it yourself, if that is what you want."
                pending = [*candidate.inner, *pending]
            continue
        obstacle = _obstacle(result)
        if obstacle:
            obstacles[impl] = obstacle
        elif not result.summary.is_layer:
            reached.append(impl)
            cause = "" if result.verdict == "pass" else f" ({reason(result)})"
            _tell(f"{impl}: {result.verdict} at one size{cause}")
    return reached, obstacles


def _described(job: Job) -> Result:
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


def _write_table(project: Project, reached: Sequence[str]) -> None:
    """List the models in pyproject.toml, unless it has a list. Exit if the repo then has no model to gate."""
    from vitspec.onboarding.gate_files import add_implementations

    path = project.root / "pyproject.toml"
    gated = reached
    if "implementations" in project.table:
        gated = project.implementations
        news = f"{path} has its implementations already, and was left as it is."
        if reached:
            news += " To gate these too, add them to the list:"
        _tell(news, reached)
    elif reached:
        add_implementations(path, reached)
        _tell(f"Wrote [tool.vitspec] in {path}. Run `vitspec check` to gate it.")
    if not gated:
        _tell("There is no model to gate, so nothing was written. Try one by name: vitspec check path/to/vit.py")
        raise typer.Exit(FAILED)


def _offer_workflow(project: Project, is_wanted: bool | None) -> None:
    """Write the GitHub workflow if it is wanted. If no flag has said, ask on a terminal."""
    from vitspec.onboarding.gate_files import workflow_path, write_workflow

    target = workflow_path(project.root)
    shown = os.path.relpath(target).replace(os.sep, "/")
    if os.path.lexists(target):
        _tell(f"{shown} is there already, and was left as it is.")
    elif is_wanted or (is_wanted is None and sys.stdin.isatty() and typer.confirm(f"Write {shown}?")):
        has_source = write_workflow(project.root)
        todo = "" if has_source else " Set its VITSPEC_SOURCE to the git URL that you got vitspec from."
        _tell(f"Wrote {shown}.{todo}")
    elif is_wanted is None:
        _tell(f"For GitHub Actions, `vitspec init --workflow` writes {shown}.")


def _tell_obstacles(obstacles: Mapping[str, str]) -> None:
    for impl, why in obstacles.items():
        _tell(f"Not reached: {impl}", [why])


def _tell(title: str, lines: Sequence[str] = ()) -> None:
    text = "\n".join([title, *(indent(line, "  ") for line in lines)])
    show(plain(text.encode(errors="backslashreplace").decode()))  # a file's name may be in any encoding
