"""Examine each model once, for all of its selected clauses, in a process of its own."""

import os
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, TextIO

from vitspec.catalogue import CLAUSES
from vitspec.compat import warnings_ignored
from vitspec.config.plan import Job
from vitspec.errors import VitspecError, one_line
from vitspec.results import Check, Result
from vitspec.rules import load_rules
from vitspec.workers.progress import showing

if TYPE_CHECKING:
    from vitspec.judging.matching import Pattern


def examine(job: Job, clauses: Sequence[str], full_trace: bool, terminal: TextIO | None) -> Result:
    """Judge one model. Whatever goes wrong becomes the `error` of its result."""
    if job.error is not None:
        return not_examined(job.impl, job.error)
    try:
        with warnings_ignored(), showing(job.impl, "loading torch", terminal):
            # Here, so that xdist's controller never loads torch; and before the fork, so that no worker has to.
            from vitspec.judging.matching import judged
            from vitspec.judging.run import SuiteRun
            from vitspec.workers.hosting import hosted

            load_rules()
            with hosted(SuiteRun(job.impl, job.settings), job.impl, job.settings) as worker:
                worker.call(_prepare)
                result = judged(worker, clauses, _pattern(job.like) if job.like else None)
    except VitspecError as error:
        return replace(not_examined(job.impl, str(error)), seed=job.settings.seed)
    except Exception as error:  # a fault of vitspec's own must not cost a sweep its other models
        detail = traceback.format_exc() if full_trace else "Run pytest with --full-trace to see where."
        return not_examined(job.impl, f"vitspec itself failed on this model, with {one_line(error)}\n{detail}")
    if job.lock_note is not None:
        result = _with_lock_note(result, job.lock_note, job)
    return result


@cache
def _pattern(job: Job) -> "Pattern":
    from vitspec.judging.matching import Pattern

    return Pattern(job.impl, job.settings)


def _prepare(host: object) -> None:
    _share_the_cores()


@cache
def _share_the_cores() -> None:
    """Divide torch's threads among xdist's workers, which would otherwise spin waiting for each other."""
    import torch

    workers = os.environ.get("PYTEST_XDIST_WORKER_COUNT")
    if workers:
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def _with_lock_note(result: Result, note: str, job: Job) -> Result:
    """Say in a result that its model has no entry of its own in the lock file.

    A renamed model must not slip out of its lock unnoticed. So under `strict` the clause is unverified, even if it
    passed because the model is like the one that it should be.
    """
    unlocked = Check("structure.locked", "unverified" if job.settings.strict else "not-applicable", note)
    replaced = ["not-applicable"]
    if job.settings.strict and job.settings.locked is None:
        replaced.append("passed")
    checks = []
    for check in result.checks:
        if check.id == unlocked.id and check.status in replaced:
            check = unlocked
        checks.append(check)
    return replace(result, checks=tuple(checks), notes=(*result.notes, note))


def not_examined(impl: str, error: str) -> Result:
    checks = [Check(clause, "unverified", "The model was not examined.") for clause in CLAUSES]
    return Result(impl, tuple(checks), error)
