"""A constructor's arguments as a tree, whether they are parameters, fields of a config or keys of a dict."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Union

from vitspec.implementations.access import Access
from vitspec.implementations.arguments.roles import Role

Path = tuple[str, ...]  # ("config", "hidden_size")
Values = Mapping[Path, Any]

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class ArgumentSlot:
    """One argument of a constructor or a config."""

    # REQUIRED comes from a factory: as a plain default, `inspect` would take it for none, which breaks type checkers.
    default: Any = field(default_factory=lambda: REQUIRED)
    annotation: Any = None
    named: bool = True  # False if it is only hoped to get through **kwargs
    supplied: bool = False  # the default is not the constructor's own, so it has to be passed
    stray: bool = False  # a saved config holds it, but its class does not declare it
    means: tuple[Role, ...] | None = None  # as seen by changing it, which overrules its name
    stand_in: Any = field(default_factory=lambda: REQUIRED)  # passed in drawn builds, if it is no size of the ViT

    @property
    def is_aside(self) -> bool:
        """Whether its name promises nothing about the ViT."""
        return self.stray or self.means == ()


@dataclass(frozen=True)
class ConstructorSignature:
    """How to make a model, or one of its configs, from keyword arguments.

    For `ViT(config=Config(dim=64), pool="cls")`, `pool` is an `ArgumentSlot`, and `config` is another of these with
    the member `dim`. The values of a call are kept flat, by path: `{("config", "dim"): 64, ("pool",): "cls"}`.
    """

    opening: str  # the call up to its first argument: "ViT(", "dict(defaults, "
    make: Callable[..., Any]
    members: Mapping[str, Union[ArgumentSlot, "ConstructorSignature"]]
    required: bool = True  # otherwise it is left out while none of its members is set
    open: bool = False  # whether it takes names beyond its members
    is_class_default: bool = False  # the argument's default is this config's class, and not an instance
    is_tower: bool = False  # the config of one of several models, each with sizes of its own
    access: Access = field(default_factory=Access)

    @property
    def name(self) -> str:
        """The name of the class or function that is called."""
        return self.opening.partition("(")[0]

    def walk(self, prefix: Path = ()) -> Iterator[tuple[Path, Union[ArgumentSlot, "ConstructorSignature"]]]:
        """Yield every argument and config with its path, each config before its members."""
        for name, member in self.members.items():
            yield (*prefix, name), member
            if isinstance(member, ConstructorSignature):
                yield from member.walk((*prefix, name))

    def slots(self) -> dict[Path, ArgumentSlot]:
        return {path: member for path, member in self.walk() if isinstance(member, ArgumentSlot)}

    def towers(self) -> list[Path]:
        return [path for path, member in self.walk() if isinstance(member, ConstructorSignature) and member.is_tower]

    def having(self, path: Path, member: Union[ArgumentSlot, "ConstructorSignature", None]) -> "ConstructorSignature":
        """Return a copy with one member added, replaced or, given None, removed."""
        members = dict(self.members)
        if len(path) > 1:
            inner = members[path[0]]
            assert isinstance(inner, ConstructorSignature)
            members[path[0]] = inner.having(path[1:], member)
        elif member is None:
            members.pop(path[0], None)
        else:
            members[path[0]] = member
        return replace(self, members=members)

    def with_default(self, path: Path, value: Any) -> "ConstructorSignature":
        """Return a copy in which an argument is passed this value, wherever it would have had its default."""
        member = self.members.get(path[0])
        if isinstance(member, ConstructorSignature):
            return self.having(path[:1], replace(member.with_default(path[1:], value), required=True))
        return self.having(path, replace(member or ArgumentSlot(named=False), default=value, supplied=True))

    def assemble(self, values: Values) -> Any:
        """Make the configs, and call the constructor with them."""
        return self.make(**self._arguments(values, ConstructorSignature.assemble, lambda value: value))

    def spell(self, values: Values) -> str:
        """Write the call as a user would type it."""
        arguments = self._arguments(values, ConstructorSignature.spell, literal)
        call = self.opening + ", ".join(f"{name}={text}" for name, text in arguments.items())
        return ".".join([call.removesuffix(", ") + ")", *self.access.names])

    def through(self, **changes: Any) -> "ConstructorSignature":
        """Return a copy with another way to the ViT."""
        return replace(self, access=replace(self.access, **changes))

    def _arguments(
        self, values: Values, of_config: Callable[["ConstructorSignature", Values], Any], of_value: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """Collect the keyword arguments of this call, each config and each value as the two functions give it."""
        arguments = {}
        passed = [path[0] for path in values]
        for name in dict.fromkeys([*self.members, *passed]):
            member = self.members.get(name)
            inner = {path[1:]: value for path, value in values.items() if path[0] == name}
            if () in inner:
                arguments[name] = of_value(inner[()])
            elif isinstance(member, ConstructorSignature) and (inner or member.required):
                arguments[name] = of_config(member, inner)
            elif isinstance(member, ArgumentSlot) and member.supplied:
                arguments[name] = of_value(member.default)
        return arguments


def literal(value: Any) -> str:
    """Write a value as in a call: a class or a function by its name."""
    return getattr(value, "__name__", None) or repr(value)


def is_inside(path: Path, given: Values) -> bool:
    """Tell whether a config that holds this argument is given as a whole."""
    return any(path[:length] in given for length in range(1, len(path)))


def dotted(path: Path) -> str:
    return ".".join(path)
