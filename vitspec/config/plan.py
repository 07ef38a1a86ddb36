"""What a run examines: each implementation with its settings, from the command line and the project's files."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vitspec.config.lock import Lock, entry_for
from vitspec.config.project import LOCK_FILE, Project, dotted
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError

Expand = Callable[[str], Sequence[str]]  # from a name with wildcards to those that it stands for


@dataclass(frozen=True, eq=False)
class Job:
    impl: str
    settings: Settings
    error: str | None = None  # why it cannot be examined at all
    lock_note: str | None = None  # set if there is a lock file, and no entry of its own in it
    like: "Job | None" = None  # the model that it is to be like; one object for all that name the same


@dataclass(frozen=True)
class Plan:
    project: Project
    impls: Sequence[str]  # wildcards are still unexpanded, since that imports their library
    command_line: Mapping[str, Any]
    lock: Lock

    def __post_init__(self) -> None:
        if not self.impls:
            raise VitspecError(
                "No implementation is named. Name one, as in `vitspec check mypkg.vit` or `pytest conformance --impl "
                'mypkg.vit`, or add implementations = ["mypkg.vit"] under [tool.vitspec] in pyproject.toml.'
            )
        for impl in self.impls:
            try:
                os.fsencode(impl)
            except UnicodeEncodeError as error:
                raise VitspecError(
                    f"{impl} cannot be written in this system's encoding, {error.encoding}. Set PYTHONUTF8=1."
                ) from None

    def jobs(self, expand: Expand) -> list[Job]:
        self.project.make_importable()
        jobs = {job.impl: job for impl in self.impls for job in self._expanded(impl, expand)}.values()
        names = {job.settings.like for job in jobs}
        likes = {name: Job(name, self.project.settings(name, self.command_line)) for name in names if name}
        return [replace(job, like=likes.get(job.settings.like or "")) for job in jobs]

    def _expanded(self, pattern: str, expand: Expand) -> Iterator[Job]:
        try:
            impls = expand(pattern)
        except VitspecError as error:
            yield Job(pattern, self.project.settings(pattern, self.command_line), error=str(error))
        else:
            yield from map(self._job, impls)

    def _job(self, impl: str) -> Job:
        job = Job(impl, self.project.settings(impl, self.command_line))
        if not self.lock:
            return job
        name, hint = self.project.name(impl), f"Run `vitspec lock {shlex.quote(impl)}` to give it an entry of its own."
        entry = entry_for(name, self.lock)
        if entry is None:
            # An entry that no model of this run has may be this one's, under an earlier name.
            taken = {entry_for(self.project.name(other), self.lock) for other in self.impls}
            spare = ", ".join(one for one in self.lock if one not in taken)
            note = f"Not locked: {LOCK_FILE} has no entry for {name}{f', only for {spare}' * bool(spare)}. {hint}"
            return replace(job, lock_note=note)
        borrowed = None if dotted(entry) == dotted(name) else f"Compared with {entry} in {LOCK_FILE}. {hint}"
        return Job(impl, replace(job.settings, locked=self.lock[entry]), lock_note=borrowed)
