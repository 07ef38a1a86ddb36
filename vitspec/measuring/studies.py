"""Make each measurement once, however many rules ask for it."""

from collections.abc import Callable
from typing import Any, TypeVar

from vitspec.outcome import Crash, Unverified

Study = TypeVar("Study")


class Studies(dict[Callable[..., Any], Any]):
    """The result of each function that has been asked for, or what stopped it."""

    def of(self, function: Callable[[Any], Study], subject: object) -> Study:
        if function not in self:
            try:
                self[function] = function(subject)
            except (Crash, Unverified) as problem:
                self[function] = problem.with_traceback(None)
        if isinstance(self[function], Exception):
            raise self[function]
        return self[function]

    def made(self, function: Callable[[Any], Study]) -> Study | None:
        """Return the result of a function that has been asked for and was not stopped, and otherwise None."""
        result = self.get(function)
        return None if isinstance(result, Exception) else result
