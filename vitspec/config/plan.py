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

    def settings(self, impl: str) -> Settings:
        return self.project.settings(impl, self.command_line)

    def jobs(self, expand: Expand) -> list[Job]:
        self.project.make_importable()
        found = {job.impl: job for impl in self.impls for job in self._expanded(impl, expand)}
        # An entry that no model of this run has may be that of one which was renamed.
        taken = {entry_for(self.project.name(impl), self.lock) for impl in found}
        spare = [entry for entry in self.lock if entry not in taken]
        jobs = [self._with_lock(job, spare) if self.lock and job.error is None else job for job in found.values()]
        names = {job.settings.like for job in jobs}
        likes = {name: Job(name, self.settings(name)) for name in names if name}
        return [replace(job, like=likes.get(job.settings.like or "")) for job in jobs]

    def _expanded(self, pattern: str, expand: Expand) -> Iterator[Job]:
        try:
            impls = expand(pattern)
        except VitspecError as error:
            yield Job(pattern, self.settings(pattern), error=str(error))
        else:
            yield from (Job(impl, self.settings(impl)) for impl in impls)

    def _with_lock(self, job: Job, spare: Sequence[str]) -> Job:
        impl = job.impl
        name, hint = self.project.name(impl), f"Run `vitspec lock {shlex.quote(impl)}` to give it an entry of its own."
        entry = entry_for(name, self.lock)
        if entry is None:
            others = f", only for {', '.join(spare)}" if spare else ""
            note = f"Not locked: {LOCK_FILE} has no entry for {name}{others}. {hint}"
            return replace(job, lock_note=note)
        borrowed = None if dotted(entry) == dotted(name) else f"Compared with {entry} in {LOCK_FILE}. {hint}"
        return Job(impl, replace(job.settings, locked=self.lock[entry]), lock_note=borrowed)
