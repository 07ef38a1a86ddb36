"""Hold values to their annotations. jaxtyping decides on each array; this module finds them, and words the problem."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from inspect import Parameter, get_annotations, getmodule, signature, unwrap
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

from jaxtyping import AbstractArray, AnnotationError
from torch import Tensor
from torch.fx import Proxy

_DTYPES = {
    "Float": "a floating-point dtype",
    "Int": "a signed integer dtype",
    "UInt": "an unsigned integer dtype",
    "Integer": "an integer dtype",
    "Complex": "a complex dtype",
    "Inexact": "a floating-point or complex dtype",
    "Real": "a floating-point or integer dtype",
    "Num": "a numeric dtype",
}
_AXIS = re.compile(r"(?:(?P<label>[^=]*)=)?(?P<marks>[#*_?]*)(?P<size>.*)")


def array_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations that may hold a jaxtyping array, by argument, with the result's under "return"."""
    parameters = signature(function).parameters
    hints = _resolved(function, getattr(unwrap(function), "__globals__", {}))
    return {name: _as_bound(hint, parameters[name]) if name in parameters else hint for name, hint in hints.items()}


@cache
def _field_hints(record: type) -> dict[str, Any]:
    return _resolved(record, getattr(getmodule(record), "__dict__", {}))


def _resolved(owner: Any, names: dict[str, Any]) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for name, given in get_annotations(owner).items():
        try:  # one at a time, so that a name imported under TYPE_CHECKING costs the others nothing
            hints |= get_type_hints(SimpleNamespace(__annotations__={name: given}), names)
        except NameError as error:
            warnings.warn(f"{owner.__qualname__}: `{name}` is not shape-checked, since {error}.", stacklevel=1)
    return {name: hint for name, hint in hints.items() if _holds_arrays(hint)}


def _as_bound(hint: Any, parameter: Parameter) -> Any:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    if parameter.kind is Parameter.VAR_KEYWORD:
        return dict[str, hint]
    return hint | None if parameter.default is None else hint


def _is_array(hint: Any) -> bool:
    return get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, AbstractArray)


def _is_record(hint: Any) -> bool:
    is_class = get_origin(hint) is None and isinstance(hint, type)
    return is_typeddict(hint) or (is_class and issubclass(hint, tuple) and hasattr(hint, "_fields"))


def _holds_arrays(hint: Any) -> bool:
    return _is_array(hint) or _is_record(hint) or any(map(_holds_arrays, get_args(hint)))


class Scope:
    """The values of one call, among which an axis's name has one size. Use it inside a `jaxtyped` scope."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._accepted: list[tuple[Any, Any]] = []  # each hint with its array

    def problem(self, hint: Any, value: Any, subject: str) -> str | None:
        kind, inside = get_origin(hint), get_args(hint)
        if isinstance(value, Proxy):  # torch.fx traces without shapes
            return None
        if kind in (Union, UnionType):
            return self._of_union(inside, value, subject)
        if _is_array(hint):
            return self._of_array([hint], value, subject)
        if _is_record(hint):
            return self._of_record(hint, value, subject)
        if not (_holds_arrays(hint) and isinstance(kind, type) and issubclass(kind, Sequence | Mapping)):
            return None  # an iterator would be used up
        if not isinstance(value, kind):
            return f"{subject} is {type(value)}, expected a {kind.__name__}"
        is_fixed = kind is tuple and inside[-1] is not ...
        if is_fixed and len(value) != len(inside):
            return f"{subject} has {len(value)} items, expected {len(inside)}"
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            own = inside[key] if is_fixed else inside[isinstance(value, Mapping)]
            if problem := self.problem(own, item, f"item {key!r} of {subject}"):
                return problem
        return None

    def _of_record(self, hint: type, value: Any, subject: str) -> str | None:
        """A NamedTuple or a TypedDict."""
        given = dict(zip(getattr(hint, "_fields", ()), value, strict=False)) if isinstance(value, tuple) else value
        fields = (one for one in _field_hints(hint).items() if isinstance(given, Mapping) and one[0] in given)
        return next(
            filter(None, (self.problem(own, given[name], f"`{name}` of {subject}") for name, own in fields)), None
        )

    def _of_union(self, options: Sequence[Any], value: Any, subject: str) -> str | None:
        arrays, others = [one for one in options if _is_array(one)], [one for one in options if not _is_array(one)]
        if value is None and NoneType in others:
            return None
        others = [one for one in others if one is not NoneType]
        if not others or (arrays and hasattr(value, "shape")):
            return self._of_array(arrays, value, subject)
        problems = [self.problem(one, value, subject) for one in others]
        return problems[0] if all(problems) else None

    def _of_array(self, options: Sequence[Any], value: Any, subject: str) -> str | None:
        for hint in options:
            try:
                fits = isinstance(value, hint)
            except AnnotationError:
                return (
                    f"{subject} has the axes {_layout(hint)}, which cannot be worked out. An expression may use "
                    "the axes that stand alone before it, and arguments in braces, as in {self.dim}"
                )
            if fits:
                self._accepted.append((hint, value))
                return None
        return f"{subject} {self._in_words(options, value)}"

    def _in_words(self, options: Sequence[Any], value: Any) -> str:
        kind = options[0].array_type
        if not hasattr(value, "shape") or not any(_is_instance(value, one.array_type) for one in options):
            return f"is {type(value)}, expected {'a tensor' if kind in (Tensor, Any) else kind}"
        typed = [one for one in options if _has_dtype(value, one)]
        if not typed:
            names = dict.fromkeys(one.__name__.partition("[")[0] for one in options)
            expected = " or ".join(_DTYPES.get(name, f"the dtype {name.lower()}") for name in names)
            return f"has dtype {value.dtype}, expected {expected}"
        bound: dict[str, Any] = {}
        for hint, array in self._accepted:
            list(self._wrong_axes(hint, list(array.shape), bound))
        shape = list(value.shape)
        for hint in typed:
            for label, size, wanted in self._wrong_axes(hint, shape, dict(bound)):
                return f"has {size} on axis `{label}`, expected {wanted} (shape {shape}, axes {_layout(hint)})"
        return f"has shape {shape}, expected the axes {' or '.join(map(_layout, typed))}"

    def _wrong_axes(self, hint: Any, shape: list[int], bound: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """Each with its size and the expected one; none if the number of axes is wrong. It adds to `bound`."""
        axes = [found for axis in hint.dim_str.replace("...", "*_").split() if (found := _AXIS.fullmatch(axis))]
        sizes: list[Any] = list(shape)
        for index, axis in enumerate(axes):
            if "*" in axis["marks"] and len(shape) >= len(axes) - 1:
                span = slice(index, index + len(shape) - len(axes) + 1)
                sizes[span] = [shape[span]]
        for axis, size in zip(axes, sizes, strict=True) if len(sizes) == len(axes) else ():
            if "_" in axis["marks"] or ("#" in axis["marks"] and (size == 1 or isinstance(size, list))):
                continue
            if axis["size"].isidentifier():
                wanted = bound.setdefault(axis["size"], size)
            else:  # as jaxtyping reads it: an f-string over the arguments, then an expression over the axes
                wanted = eval(eval(f"f'{axis['size']}'", dict(self._arguments)), dict(bound))
            if size != wanted:
                yield axis["label"] or axis[0], size, wanted


def _is_instance(value: Any, kind: Any) -> bool:
    return kind is Any or isinstance(value, kind)


def _has_dtype(value: Any, hint: Any) -> bool:
    """A hint lists the names of its dtypes, or patterns of them. `Shaped` has no list, and takes any."""
    name = str(value.dtype).rpartition(".")[2]
    return not isinstance(hint.dtypes, Sequence) or any(re.fullmatch(one, name) for one in hint.dtypes)


def _layout(hint: Any) -> str:
    return f"[{', '.join(axis.partition('=')[0] for axis in hint.dim_str.split())}]"
