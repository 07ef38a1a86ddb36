"""Hold values to their annotations: find each array in a value, let beartype judge it, and word any problem."""

import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from inspect import Parameter, get_annotations, getmodule, signature, unwrap
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints, is_typeddict, no_type_check

from beartype.door import is_bearable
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
    """Return the annotations that may hold a jaxtyping array, by argument, with the result's under "return"."""
    hints = _resolved(function, getattr(unwrap(function), "__globals__", {}))
    for name, parameter in signature(function).parameters.items():
        if name in hints:
            hints[name] = _as_bound(hints[name], parameter)
    return hints


class _WrongAxis(NamedTuple):
    label: str
    size: Any  # a list, for an axis with a star
    wanted: Any


class CallCheck:
    """The values of one call, among which an axis's name has one size. Use it inside a `jaxtyped` scope.

    beartype decides whether a value fits an array's annotation, or a union of them. Containers are opened here, since
    beartype looks at one item of a list, chosen at random: a wrong item would be found in some calls only.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        self._accepted: list[tuple[Sequence[Any], Any]] = []  # each array so far, after the annotations it might fit

    def problem(self, hint: Any, value: Any, subject: str) -> str | None:
        """Say what is wrong with `value`, in a sentence about `subject`, or return None if it fits `hint`."""
        if isinstance(value, Proxy):  # torch.fx traces without shapes
            return None
        if _is_array(hint):
            return self._of_array([hint], value, subject)
        kind = get_origin(hint)
        if kind in (Union, UnionType):
            return self._of_union(get_args(hint), value, subject)
        if _is_record(hint):
            return self._of_record(hint, value, subject)
        if _holds_arrays(hint) and isinstance(kind, type) and issubclass(kind, Sequence | Mapping):
            return self._of_container(kind, get_args(hint), value, subject)
        return None  # it holds no array, or is an iterator, which a check would use up

    def _of_array(self, options: Sequence[Any], value: Any, subject: str) -> str | None:
        try:
            fits = is_bearable(value, reduce(operator.or_, options))
        except AnnotationError:
            return (
                f"{subject} has the axes {_layouts(options)}, which cannot be worked out. An expression may use "
                "the axes that stand alone before it, and arguments in braces, as in {self.dim}"
            )
        if not fits:
            return f"{subject} {self._in_words(options, value)}"
        self._accepted.append((options, value))
        return None

    def _of_union(self, options: Sequence[Any], value: Any, subject: str) -> str | None:
        if value is None and NoneType in options:
            return None
        arrays = [hint for hint in options if _is_array(hint)]
        others = [hint for hint in options if hint is not NoneType and not _is_array(hint)]
        if not others or (arrays and hasattr(value, "shape")):
            return self._of_array(arrays, value, subject)
        problems = [self.problem(hint, value, subject) for hint in others]
        return problems[0] if all(problems) else None

    def _of_container(self, kind: type[Any], inside: Sequence[Any], value: Any, subject: str) -> str | None:
        """Check every item of a sequence or a mapping. `inside` are the arguments of its annotation."""
        if not isinstance(value, kind):
            return f"{subject} is {type(value)}, expected a {kind.__name__}"
        if isinstance(value, Mapping):
            items = [(key, inside[1], item) for key, item in value.items()]
        elif kind is not tuple or inside[-1] is ...:
            items = [(number, inside[0], item) for number, item in enumerate(value)]
        elif len(value) == len(inside):
            items = [(number, inside[number], item) for number, item in enumerate(value)]
        else:
            return f"{subject} has {len(value)} items, expected {len(inside)}"
        for key, hint, item in items:
            problem = self.problem(hint, item, f"item {key!r} of {subject}")
            if problem:
                return problem
        return None

    def _of_record(self, hint: type, value: Any, subject: str) -> str | None:
        """Check the fields of a NamedTuple or a TypedDict."""
        if isinstance(value, tuple):
            value = dict(zip(getattr(hint, "_fields", ()), value, strict=False))
        if not isinstance(value, Mapping):
            return None
        for name, field_hint in _field_hints(hint).items():
            if name in value:
                problem = self.problem(field_hint, value[name], f"`{name}` of {subject}")
                if problem:
                    return problem
        return None

    def _in_words(self, options: Sequence[Any], value: Any) -> str:
        """Name the first respect in which a value fits none of `options`: its class, its dtype, an axis or its rank."""
        has_class = any(hint.array_type is Any or isinstance(value, hint.array_type) for hint in options)
        if not (has_class and hasattr(value, "shape")):
            kind = options[0].array_type
            return f"is {type(value)}, expected {'a tensor' if kind in (Tensor, Any) else kind}"
        typed = [hint for hint in options if _has_dtype(value, hint)]
        if not typed:
            names = dict.fromkeys(hint.__name__.partition("[")[0] for hint in options)
            expected = " or ".join(_DTYPES.get(name, f"the dtype {name.lower()}") for name in names)
            return f"has dtype {value.dtype}, expected {expected}"
        shape, bound = list(value.shape), self._bound_axes()
        for hint in typed:
            axis = self._wrong_axis(hint, shape, dict(bound))
            if axis:
                seen = f"has {axis.size} on axis `{axis.label}`, expected {axis.wanted}"
                return f"{seen} (shape {shape}, axes {_layouts([hint])})"
        return f"has shape {shape}, expected the axes {_layouts(typed)}"

    def _bound_axes(self) -> dict[str, Any]:
        """Work out the size that each axis's name has got from the arrays that were accepted."""
        bound: dict[str, Any] = {}
        for options, array in self._accepted:
            for hint in options:
                if isinstance(array, hint):
                    self._wrong_axis(hint, list(array.shape), bound)
                    break
        return bound

    def _wrong_axis(self, hint: Any, shape: list[int], bound: dict[str, Any]) -> _WrongAxis | None:
        """Find the first axis with a wrong size, unless the number of axes is wrong. Names are added to `bound`."""
        for axis, size in _sizes_by_axis(hint, shape):
            may_broadcast = "#" in axis["marks"] and (size == 1 or isinstance(size, list))
            if "_" in axis["marks"] or may_broadcast:
                continue
            if axis["size"].isidentifier():
                wanted = bound.setdefault(axis["size"], size)
            else:  # as jaxtyping reads it: an f-string over the arguments, then an expression over the axes
                wanted = eval(eval(f"f'{axis['size']}'", dict(self._arguments)), dict(bound))
            if size != wanted:
                return _WrongAxis(axis["label"] or axis[0], size, wanted)
        return None


# jaxtyping's import hook would give each method a scope of its own, which does not know the axes of the call.
no_type_check(CallCheck)


def _sizes_by_axis(hint: Any, shape: list[int]) -> list[tuple[re.Match[str], Any]]:
    """Pair each axis of an annotation with its size, or with its sizes if it has a star. Empty if the rank is wrong."""
    axes = []
    for text in hint.dim_str.replace("...", "*_").split():
        axis = _AXIS.fullmatch(text)
        assert axis is not None
        axes.append(axis)
    sizes: list[Any] = list(shape)
    for index, axis in enumerate(axes):
        if "*" in axis["marks"] and len(shape) >= len(axes) - 1:
            span = slice(index, index + len(shape) - len(axes) + 1)
            sizes[span] = [shape[span]]
    return list(zip(axes, sizes, strict=True)) if len(sizes) == len(axes) else []


@cache
def _field_hints(record: type) -> dict[str, Any]:
    return _resolved(record, getattr(getmodule(record), "__dict__", {}))


def _resolved(owner: Any, names: dict[str, Any]) -> dict[str, Any]:
    """Evaluate the annotations of a function or a class among `names`, and keep those that hold arrays."""
    hints: dict[str, Any] = {}
    for name, given in get_annotations(owner).items():
        try:  # one at a time, so that a name imported under TYPE_CHECKING costs the others nothing
            hints |= get_type_hints(SimpleNamespace(__annotations__={name: given}), names)
        except NameError as error:
            warnings.warn(f"{owner.__qualname__}: `{name}` is not shape-checked, since {error}.", stacklevel=1)
    return {name: hint for name, hint in hints.items() if _holds_arrays(hint)}


def _as_bound(hint: Any, parameter: Parameter) -> Any:
    """Turn a parameter's annotation into that of the value which the function sees, as for `*args`."""
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    if parameter.kind is Parameter.VAR_KEYWORD:
        return dict[str, hint]
    return hint | None if parameter.default is None else hint


def _is_array(hint: Any) -> bool:
    return isinstance(hint, type(AbstractArray)) and issubclass(hint, AbstractArray)


def _is_record(hint: Any) -> bool:
    is_class = get_origin(hint) is None and isinstance(hint, type)
    return is_typeddict(hint) or (is_class and issubclass(hint, tuple) and hasattr(hint, "_fields"))


def _holds_arrays(hint: Any) -> bool:
    return _is_array(hint) or _is_record(hint) or any(map(_holds_arrays, get_args(hint)))


def _has_dtype(value: Any, hint: Any) -> bool:
    """A hint lists the names of its dtypes, or patterns of them. `Shaped` has no list, and takes any."""
    name = str(value.dtype).rpartition(".")[2]
    return not isinstance(hint.dtypes, Sequence) or any(re.fullmatch(pattern, name) for pattern in hint.dtypes)


def _layouts(hints: Sequence[Any]) -> str:
    """Write out the axes of annotations, as in "[batch, keys] or [batch, queries, keys]"."""
    layouts = []
    for hint in hints:
        labels = [axis.partition("=")[0] for axis in hint.dim_str.split()]
        layouts.append(f"[{', '.join(labels)}]")
    return " or ".join(layouts)
