"""How a statement may change an object, and how such a change carries over to the other names of that object."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

_LONGEST_CHAIN = 4  # of attributes; it is cut there, so that `node = node.next` comes to an end


class How(Enum):
    """The ways in which a statement may change an object."""

    BOUND = auto()  # the name gets another value
    SET = auto()  # an attribute or an item of the object is set or deleted
    CALLED = auto()  # one of its methods is called
    HANDED = auto()  # it is an argument of a call whose result is thrown away
    LENT = auto()  # it is an argument of a call whose result is used
    INSIDE = auto()  # a function of the project's changes the globals of its own module
    PERHAPS = auto()  # the statement is worth running, but nothing is held against the object if it fails


@dataclass(frozen=True)
class AccessPath:
    """An object, as a name and the attributes that lead on from it: `model.blocks`."""

    name: str
    attributes: tuple[str, ...] = ()
    is_exact: bool = True  # if not, it is that object or something inside it, as `model.blocks[i]` is

    @property
    def goes_past_its_name(self) -> bool:
        return bool(self.attributes) or not self.is_exact

    def within(self) -> "AccessPath":
        """Return the path of anything inside this object."""
        return replace(self, is_exact=False)

    def then(self, rest: "AccessPath") -> "AccessPath":
        """Return where `rest` leads if its name stands for this path."""
        if not self.is_exact:
            return self
        return AccessPath(self.name, self.attributes + rest.attributes, rest.is_exact)


@dataclass(frozen=True)
class Mutation:
    """A change that a statement may make to one object."""

    path: AccessPath
    how: How
    word: str = ""  # the attribute that is set, or the function or method that is called
    caller: str = ""  # for an argument, the name that the call begins with: `wandb` in `wandb.init(config=config)`
    by_keyword: bool = False


def binding(name: str) -> Mutation:
    """Return the change that gives a name another value."""
    return Mutation(AccessPath(name), How.BOUND)


@dataclass(frozen=True)
class Referent:
    """An object that a value may be, lie in or hold."""

    path: AccessPath
    is_held: bool = False  # the value was made with it and may hold it, as `Trainer(model)` holds `model`
    is_element: bool = False  # it is held since it was put into a list or a dict

    def followed(self, rest: AccessPath) -> "Referent":
        """Return what `rest` leads to if its name stands for a value with this referent."""
        if self.is_held or len(self.path.attributes) + len(rest.attributes) > _LONGEST_CHAIN:
            return replace(self, path=self.path.within())
        return Referent(self.path.then(rest))


Aliases = dict[str, set[Referent]]  # what each variable may stand for


def inside(referents: Iterable[Referent]) -> set[Referent]:
    """Return the referents of an item that is taken out of a value."""
    return {replace(referent, path=referent.path.within()) for referent in referents}


def held(referents: Iterable[Referent]) -> set[Referent]:
    """Return the referents of an object that is made with a value."""
    return {replace(referent, is_held=True) for referent in referents}


def as_elements(referents: Iterable[Referent]) -> set[Referent]:
    """Return the referents of a list or a dict into which a value is put."""
    return {replace(referent, is_held=True, is_element=not referent.is_held) for referent in referents}


def changes_through(changes: Iterable[Mutation], aliases: Aliases) -> set[Mutation]:
    """Return each change, and the same again for all that its name may stand for.

    After `layer = model.blocks[0]`, a change of `layer` is also one of something inside `model.blocks`.
    """
    found = set()
    pending = list(changes)
    while pending:
        change = pending.pop()
        if change in found:
            continue
        found.add(change)
        if change.how is How.BOUND:
            continue
        for referent in aliases.get(change.path.name, ()):
            if not referent.is_held:
                pending.append(replace(change, path=referent.followed(change.path).path))
            elif change.how in (How.SET, How.CALLED) and change.path.goes_past_its_name:
                # `trainer.net.scale = 1` may reach the net. `for part in parts: part.scale = 1` does reach each part.
                how = How.SET if referent.is_element and change.how is How.SET else How.PERHAPS
                pending.append(replace(change, path=referent.path.within(), how=how))
    return found


def referents_through(referents: Iterable[Referent], aliases: Aliases) -> set[Referent]:
    """Return each referent, and the same again for all that its name may stand for."""
    found = set(referents)
    for _ in aliases:  # no chain of variables is longer
        further = set()
        for referent in found:
            for earlier in aliases.get(referent.path.name, ()):
                path = earlier.followed(referent.path).path
                further.add(Referent(path, earlier.is_held or referent.is_held))
        if further <= found:
            break
        found |= further
    return found
