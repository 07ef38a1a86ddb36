"""Find out in which layout a model takes its images, and which part of it is to be called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vitspec.errors import Misnamed, VitspecError, suggestion
from vitspec.frameworks.translation import Order

Result = TypeVar("Result")


@dataclass(frozen=True)
class Convention:
    channels_last: bool
    one_image: bool = False


def under_its_convention(
    order: Order,
    kind: type,
    conventions: Sequence[Convention],
    attempt: Callable[[Convention], Result],
    is_plausible: Callable[[Convention, Result], bool] = lambda *_: True,
) -> Result:
    """The first that works is kept for all later builds, so that another cannot paper over a crash at some size.

    A wrong one may run by chance. So only the first of `conventions`, which is the usual one, need not be plausible.
    """
    if known := order.memory.get((kind, order.names)):
        return attempt(known)
    outcomes: list[Result | Exception] = []
    for convention in conventions:
        try:
            outcomes.append(result := attempt(convention))
        except VitspecError:
            raise
        except Exception as error:
            outcomes.append(error)
            continue
        if is_plausible(convention, result):
            order.memory[kind, order.names] = convention
            return result
    if isinstance(usual := outcomes[0], Exception):
        raise usual
    order.memory[kind, order.names] = conventions[0]
    return usual


def part_of(model: Any, names: Sequence[str]) -> Any:
    for name in names:
        found = model[int(name)] if name.isdigit() and hasattr(model, "__getitem__") else getattr(model, name, None)
        if found is None:
            choices = [one for one in (*vars(model), *vars(type(model))) if not one.startswith("_")]
            raise Misnamed(f"{type(model).__name__} has no submodule or method {name!r}.{suggestion(name, choices)}")
        model = found
    return model


def has_channels_last(sample: Sequence[int | None]) -> bool:
    """By the declared shape of one sample, in which an axis of any length is None."""
    first, last = sample[0], sample[-1]
    return len(sample) > 2 and last is not None and (first is None or last < first)
