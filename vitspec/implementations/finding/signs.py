"""What the names in a class's code say of it, before anything is built. They choose what to try, and prove nothing."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH
from vitspec.implementations.arguments.vocabulary import meanings

MATMUL = "@"  # stands for the operator among the names

_FUSED = re.compile(
    "(scaled_)?dot_product_attention|(Multi[hH]ead(DotProduct)?|Self)Attention|TransformerEncoder(Layer)?|(flex|flash)_att.*"
)
_PRODUCTS = {MATMUL, "matmul", "einsum", "bmm", "baddbmm"}
_SOFTMAX = {"softmax", "Softmax", "exp"}
_CUTTING = re.compile(
    r"(Lazy)?Conv([23][dD])?|extract_patches|[uU]nfold|pixel_unshuffle|PixelUnshuffle|(\w*_)?[pP]atch\w*"
)
_FETCHING = re.compile(r".*(from_pretrained|download\w*|fetch\w*|_url|urlretrieve|urlopen|hub\.load|requests\.get)")
_ASKS_FOR_WEIGHTS = re.compile("(use_|load_)?(pretrained|download)|weights")
_FACTORY = re.compile("make|build|create|get|vit|deit|model|net|transformer")
_SCRIPT = re.compile("^_|train|fit|test|eval|load|run|main|save|export|predict|infer|demo")


@dataclass(frozen=True)
class Signs:
    attends: bool
    takes_images: bool
    fetches: bool  # building it may download weights

    @property
    def is_a_vit(self) -> bool:
        return self.attends and self.takes_images


def is_factory_name(name: str) -> bool:
    return bool(_FACTORY.search(name.lower())) and not _SCRIPT.search(name.lower())


def signs_of(names: Iterable[str], fetches: bool = False) -> Signs:
    """`names` are those in its code and in that of its parts."""
    names = set(names)
    attends = any(map(_FUSED.fullmatch, names)) or not (names.isdisjoint(_PRODUCTS) or names.isdisjoint(_SOFTMAX))
    has_sizes = any(not (IMAGE | PATCH | GRID).isdisjoint(meanings((name,))[:1]) for name in names if "_" in name)
    return Signs(attends, has_sizes or any(map(_CUTTING.fullmatch, names)), fetches)


def may_fetch(function: ast.FunctionDef, callee_fetches: Callable[[str], bool]) -> bool:
    """Whether a call with its defaults asks for weights, or reaches a download. What an `if` guards does not count."""
    arguments = function.args
    defaults = zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)
    pairs = (*defaults, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    if any(_ASKS_FOR_WEIGHTS.fullmatch(name.arg) and _is_on(value) for name, value in pairs):
        return True
    calls = (node for statement in function.body for node in _certain(statement) if isinstance(node, ast.Call))
    return any(asks_for_weights(call) or callee_fetches(ast.unparse(call.func)) for call in calls)


def asks_for_weights(call: ast.Call) -> bool:
    """Or for a data set."""
    asks = any(_ASKS_FOR_WEIGHTS.fullmatch(one.arg or "") and _is_on(one.value) for one in call.keywords)
    return asks or bool(_FETCHING.fullmatch(ast.unparse(call.func)))


def _is_on(value: ast.expr | None) -> bool:
    """True, a text, or a member of an enumeration such as `Weights.DEFAULT`."""
    if isinstance(value, ast.Attribute):
        return value.attr.isupper()
    return isinstance(value, ast.Constant) and isinstance(value.value, bool | str) and bool(value.value)


def _certain(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, ast.If | ast.IfExp | ast.FunctionDef | ast.Lambda):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _certain(child)
