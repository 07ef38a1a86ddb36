"""`init`."""

import sys
from collections.abc import Sequence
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
from vitspec.errors import VitspecError
from vitspec.reporting.narrative import reason
from vitspec.reporting.terminal import plain
from vitspec.results import Result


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

    It reads the files to choose candidates, and imports only those. Nothing that is already set is changed. Exits 0 if
    the repo then has a model to gate, 1 if it has none, and 4 if pyproject.toml is wrong.
    """
    with plain_errors(BAD_SETUP):
        project = load_project()
        options = from_command_line(None, {"time-limit": time_limit, "memory-limit": memory_limit})
    from vitspec.onboarding.survey import candidates

    listed: Lock = {impl: {} for impl in project.table.get("implementations", ())}
    found = [one for one in candidates(project.root) if entry_for(one.impl, listed) is None]
    unreached = {one.impl: one.obstacle for one in found if one.obstacle}
    impls = [one.impl for one in found if not one.obstacle]
    _tell("These look like ViTs, and will be imported:" if impls else "No further class looks like a ViT.", impls)
    reached = []
    project.make_importable()
    for impl in () if dry_run else impls:
        typed = project.as_typed(impl)
        result = _tried(Job(typed, project.settings(typed, options)))
        if obstacle := _obstacle(result):
            unreached[impl] = obstacle
        elif not result.summary.is_layer:
            reached.append(impl)
            _tell(f"{impl}: {result.verdict} at one size" + f" ({reason(result)})" * (result.verdict != "pass"))
    for impl, why in unreached.items():
        _tell(f"Not reached: {impl}", [why])
    if not dry_run:
        with plain_errors(BAD_SETUP):
            _write(project, reached, workflow)


def _tried(job: Job) -> Result:
    try:
        return examined(job, methodcaller("describe"))
    except VitspecError as error:
        return Result(job.impl, error=str(error))


def _obstacle(result: Result) -> str | None:
    has_attention = any(part.kind == "attention" for part in result.summary.parts)
    if result.error is None and result.verdict == "unverified" and not has_attention:
        return "It runs, but no attention was found in it."
    return result.error


def _write(project: Project, reached: Sequence[str], workflow: bool | None) -> None:
    from vitspec.onboarding.gate_files import WORKFLOW, add_implementations, write_workflow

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
    target = project.root / WORKFLOW
    if target.exists():
        _tell(f"{WORKFLOW.as_posix()} is there already, and was left as it is.")
    elif workflow or (workflow is None and sys.stdin.isatty() and typer.confirm(f"Write {WORKFLOW.as_posix()}?")):
        todo = "" if write_workflow(target) else " Set its VITSPEC_SOURCE to the git URL that you got vitspec from."
        _tell(f"Wrote {WORKFLOW.as_posix()}.{todo}")
    elif workflow is None:
        _tell(f"For GitHub Actions, `vitspec init --workflow` writes {WORKFLOW.as_posix()}.")


def _tell(title: str, lines: Sequence[str] = ()) -> None:
    show(plain("\n".join([title, *(indent(line, "  ") for line in lines)])))
