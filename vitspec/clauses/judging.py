"""Turn a function of one specimen into the judge of a clause."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path

from vitspec.errors import VitspecError, one_line
from vitspec.measuring.case import ModelCase
from vitspec.outcome import Crash, Outcome, Unverified, broken

Judge = Callable[[ModelCase], Outcome]
JUDGES: dict[str, Judge] = {}


def judges(clause: str) -> Callable[[Judge], Judge]:
    """Register a function as the judge of `clause`. It runs once for each specimen."""

    def register(function: Judge) -> Judge:
        @functools.wraps(function)
        def judge(model: ModelCase) -> Outcome:
            if clause not in model.outcomes:
                with model.threads():
                    model.outcomes[clause] = _settled(clause, function, model)
            return model.outcomes[clause]

        JUDGES[clause] = judge
        return judge

    return register


def _settled(clause: str, function: Judge, model: ModelCase) -> Outcome:
    try:
        return function(model)
    except Unverified as unverified:
        return unverified.outcome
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
