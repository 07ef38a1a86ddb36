"""Examine each model once, for all of its selected clauses, in a process of its own."""

import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from vitspec.catalogue import CLAUSES
from vitspec.compat import warnings_ignored
from vitspec.config.plan import Job
from vitspec.errors import VitspecError, one_line
from vitspec.results import Check, Result
from vitspec.rules import load_rules


@dataclass(frozen=True)
class _Examiner:
    job: Job
    clauses: Sequence[str]

    def run(self) -> Result:
        """All the clauses run before any is reported, since only then is it known which failure explains which."""
        from vitspec.judging.run import SuiteRun

        _share_the_cores()
        suite_run = SuiteRun(self.job.impl, self.job.settings)
        for clause in self.clauses:
            suite_run.check(clause)
        return suite_run.result()


def examine(job: Job, clauses: Sequence[str], full_trace: bool) -> Result:
    if job.error is not None:
        return not_examined(job.impl, job.error)
    try:
        with warnings_ignored():
            # Here, so that xdist's controller never loads torch; and before the fork, so that no worker has to.
            import vitspec.judging.run  # noqa: F401
            from vitspec.workers.hosting import hosted

            load_rules()
            with hosted(_Examiner(job, clauses), job.impl, job.settings) as worker:
                result = worker.call(_Examiner.run)
    except VitspecError as error:
        return replace(not_examined(job.impl, str(error)), seed=job.settings.seed)
    except Exception as error:  # a fault of vitspec's own must not cost a sweep its other models
        detail = traceback.format_exc() if full_trace else "Run pytest with --full-trace to see where."
        return not_examined(job.impl, f"vitspec itself failed on this model, with {one_line(error)}\n{detail}")
    return result if job.lock_note is None else _with_lock_note(result, job.lock_note, job.settings.strict)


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
