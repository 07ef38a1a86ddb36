"""Examine each model once, for all of its selected clauses."""

import ctypes
import gc
import os
import platform
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from vitspec.catalogue import CLAUSES
from vitspec.errors import one_line
from vitspec.plan import Job
from vitspec.results import Check, Result
from vitspec.suite import ClauseTest


def examine(job: Job, tests: Iterable[ClauseTest], full_trace: bool) -> Result:
    """All the clauses run before any is reported, since only then is it known which failure explains which."""
    if job.error is not None:
        return not_examined(job.impl, job.error)
    from vitspec.clauses.examination import Examination  # here, so that xdist's controller never loads torch

    _share_the_cores()
    try:
        # A repo's `filterwarnings = error` would turn a library's deprecation into a crash of the model.
        with warnings.catch_warnings(action="ignore"):
            examination = Examination(job.impl, job.settings)
            for clause in tests:
                examination.check(clause.id, clause.test)
            result = examination.result()
    except Exception as error:  # a fault of vitspec's own must not cost a sweep its other models
        detail = traceback.format_exc() if full_trace else "Run pytest with --full-trace to see where."
        return not_examined(job.impl, f"vitspec itself failed on this model, with {one_line(error)}\n{detail}")
    return result if job.lock_note is None else _with_lock_note(result, job.lock_note, job.settings.strict)


def release_memory() -> None:
    """Between the models of a sweep, so that the largest one does not set the cost of all that follow it."""
    gc.collect()  # a trace is full of cycles
    if platform.libc_ver()[0] == "glibc":  # its allocator keeps freed pages, a gigabyte of them after a large model
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _share_the_cores() -> None:
    """Each xdist worker would otherwise start a thread for every core, and they would spin waiting for each other."""
    import torch

    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def _with_lock_note(result: Result, note: str, strict: bool) -> Result:
    """A renamed model must not slip out of its lock unnoticed."""
    unlocked = Check("structure.locked", "unverified" if strict else "not-applicable", note)
    checks = (
        unlocked if (check.id, check.status) == (unlocked.id, "not-applicable") else check for check in result.checks
    )
    return replace(result, checks=tuple(checks), notes=(*result.notes, note))


def not_examined(impl: str, error: str) -> Result:
    return Result(impl, tuple(Check(id, "unverified", "The model was not examined.") for id in CLAUSES), error)
