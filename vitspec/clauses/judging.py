"""Turn a function of one specimen into the judge of a clause."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path

from vitspec.clauses.outcome import Crash, Outcome, Unseen, broken
from vitspec.clauses.specimen import Specimen
from vitspec.errors import VitspecError, one_line

Judge = Callable[[Specimen], Outcome]
JUDGES: dict[str, Judge] = {}


def judges(clause: str) -> Callable[[Judge], Judge]:
    """Register a function as the judge of `clause`. It runs once for each specimen."""

    def register(function: Judge) -> Judge:
        @functools.wraps(function)
        def judge(specimen: Specimen) -> Outcome:
            if clause not in specimen.outcomes:
                with specimen.threads():
                    specimen.outcomes[clause] = _settled(clause, function, specimen)
            return specimen.outcomes[clause]

        JUDGES[clause] = judge
        return judge

    return register


def _settled(clause: str, function: Judge, specimen: Specimen) -> Outcome:
    try:
        return function(specimen)
    except Unseen as unseen:
        return unseen.outcome
    except Crash as crash:
        return broken(crash.finding(clause))
    except VitspecError:
        raise
    except Exception as error:
        # A model that defeats vitspec's own code is not verified, and must not stop the other models.
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(__file__).parents[1] in Path(frame.filename).parents
        ]
        where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
        return Outcome(
            "unverified", f"vitspec could not read this model (internal error at {where}: {one_line(error)})"
        )
