"""What a run examines: each implementation with its settings, from the command line and the project's files."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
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
class RunPlan:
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
        """Make one job for each model, with its entry in the lock and the model that it is to be like."""
        self.project.make_importable()
        jobs = self._expanded(expand)
        if self.lock:
            jobs = self._with_lock_entries(jobs)
        likes: dict[str, Job] = {}
        for index, job in enumerate(jobs):
            name = job.settings.like
            if name:
                if name not in likes:
                    likes[name] = Job(name, self.settings(name))
                jobs[index] = replace(job, like=likes[name])
        return jobs

    def _expanded(self, expand: Expand) -> list[Job]:
        """Make a job for each model that the names stand for. One that is named twice gets one job."""
        jobs = {}
        for pattern in self.impls:
            try:
                impls = expand(pattern)
            except VitspecError as error:
                jobs[pattern] = Job(pattern, self.settings(pattern), error=str(error))
                continue
            for impl in impls:
                jobs[impl] = Job(impl, self.settings(impl))
        return list(jobs.values())

    def _with_lock_entries(self, jobs: Sequence[Job]) -> list[Job]:
        # An entry that no model of this run has may be that of one which was renamed.
        taken = {entry_for(self.project.name(job.impl), self.lock) for job in jobs}
        spare = [entry for entry in self.lock if entry not in taken]
        return [self._with_lock_entry(job, spare) for job in jobs]

    def _with_lock_entry(self, job: Job, spare: Sequence[str]) -> Job:
        if job.error is not None:
            return job
        name = self.project.name(job.impl)
        entry = entry_for(name, self.lock)
        hint = f"Run `vitspec lock {shlex.quote(job.impl)}` to give it an entry of its own."
        if entry is None:
            others = f", only for {', '.join(spare)}" if spare else ""
            return replace(job, lock_note=f"Not locked: {LOCK_FILE} has no entry for {name}{others}. {hint}")
        job = replace(job, settings=replace(job.settings, locked=self.lock[entry]))
        if dotted(entry) != dotted(name):
            job = replace(job, lock_note=f"Compared with {entry} in {LOCK_FILE}. {hint}")
        return job
