"""What arguments with a given name mean in public ViT code. These are guesses, for calibration to confirm."""

import re
from functools import cache
from typing import Any

from torch import nn

from vitspec.implementations.arguments.blueprint import REQUIRED, Path, Slot
from vitspec.implementations.arguments.roles import IMAGE, Role

_IMG = "(image|img|im|input|in|pic|picture|frame)"
_DIM = "(dim|dims|dimension|dimensions|size|sz|d|width|features|channels|units|len|length)"
_EMB = "(embed|emb|embd|embedding|embeddings|embedded|embeding|model|token|latent|feature|feat|patchembed(ding)?)"
_HID = "(hidden|hid|hiddens)"
_MLP = "(mlp|ff|ffn|ffw|fc|feedforward|forward|intermediate|inter|pwff|dense)"
_SITE = (
    "(attn|att|attention|probs|weights|proj|projection|emb|embd|embed|embedding|pos|hidden|mlp|ff|ffn|forward|"
    "feedforward|resid|residual|blk|block|head|classifier|out|output|msa|mha|fc|linear)"
)


def _count(things: str) -> str:
    return f"(num|n|nb|no|nr|numberof|numof|noof|number)?({things})(num|nums|count|number)?"


# Patterns are matched against the whole name, in lower case and without underscores. The first match counts, and its
# likeliest meaning comes first.
_TABLE: tuple[tuple[str, tuple[Role, ...]], ...] = (
    (f"chw|{_IMG}(shape|chw)", (Role.CHW, Role.IMAGE)),
    (f"{_IMG}(height|h|rows|sizeh)|height", (Role.IMAGE_HEIGHT,)),
    (f"{_IMG}(width|w|cols|sizew)", (Role.IMAGE_WIDTH,)),
    ("(input|in)(size|sz)", (Role.IMAGE, Role.PIXELS, Role.CHANNELS, Role.WIDTH)),
    ("(input|in)(dim|dims|d|features)", (Role.CHANNELS, Role.PIXELS, Role.IMAGE, Role.WIDTH)),
    (f"(input)?{_IMG}(size|sizes|sz|dim|dims|res|resolution|side|hw|len|length)|resolution|cropsize", (Role.IMAGE,)),
    ("patch(es)?(size|sizes|sz|shape|res|resolution|side|hw|len|length)|psize|psz", (Role.PATCH,)),
    ("patch(height|h)", (Role.PATCH_HEIGHT,)),
    ("patch(width|w)", (Role.PATCH_WIDTH,)),
    ("patch(dim|dims)", (Role.PATCH, Role.PIXELS, Role.WIDTH)),
    ("patch|patches", (Role.PATCH, Role.GRID, Role.PATCH_COUNT)),
    ("kernel(size)?|tile(size)?|(patch)?stride|ps", (Role.PATCH, Role.OTHER)),
    ("grid(size)?|(num|n)?patchesper(side|row|dim|axis)", (Role.GRID, Role.PATCH)),
    (_count("patch|patches") + "|maxpatches|maxnumpatches", (Role.PATCH_COUNT, Role.GRID, Role.TOKEN_COUNT)),
    ("(num|n)(tokens|positions)|(max)?seq(uence)?(len|length)", (Role.TOKEN_COUNT, Role.PATCH_COUNT)),
    ("channels?", (Role.CHANNELS, Role.WIDTH)),
    (
        _count(f"{_IMG}?(channels?|chans?|chs?|colou?rs|bands)") + f"|{_IMG}(c|planes)|cin|nc|channelsin",
        (Role.CHANNELS,),
    ),
    (_count("(attention|attn|att|mha|msa)?heads?") + "|nh", (Role.HEADS,)),
    ("(num|n)(kv|keyvalue)heads?", (Role.HEADS, Role.OTHER)),
    (f"(attention|attn|per)?head{_DIM}|(dim|d|size)(per)?heads?", (Role.HEAD_SIZE,)),
    ("(d|dim)(k|v|q|kv|qk|key|value)|(k|v|q|qk|kv|key|value|query)(dim|size)", (Role.HEAD_SIZE, Role.INNER)),
    ("(inner|attn|attention|qkv)(dim|size)", (Role.INNER, Role.HIDDEN)),
    ("layer|block|encoder", ()),  # a part, not a count
    (
        "depth|" + _count("(hidden|encoder|enc|transformer|attention)?(layers?|lyrs?|blocks?|blks?)|encoders?"),
        (Role.DEPTH,),
    ),
    (
        f"({_MLP}|{_HID})*(ratio|mul|mult|multiplier|expansion|expand)(factor|ratio|rate)?|{_MLP}(factor|scale)",
        (Role.RATIO,),
    ),
    (f"{_MLP}(num)?{_HID}?{_DIM}|{_MLP}(num)?{_HID}|(dim|d|n|{_HID}){_MLP}{_DIM}?|ninner", (Role.HIDDEN,)),
    (f"(embed|emb|embd|embedding|embeddings|model){_DIM}|(d|dim|n)(model|embed|emb|embd|embedding)", (Role.WIDTH,)),
    (f"{_EMB}{_DIM}?|dim|d|width|ninp|dimension|(num|n)?features|(proj|projection)dim", (Role.WIDTH, Role.HIDDEN)),
    (f"{_HID}(size|d)|(num|n)?{_HID}", (Role.WIDTH, Role.HIDDEN)),
    (f"{_HID}{_DIM}|(d|dim){_HID}|hdim", (Role.HIDDEN, Role.WIDTH)),
    (_count("(out|output)?(classes|labels|categories|targets)") + "|(num|n)(class|cls|outputs?|out)", (Role.CLASSES,)),
    (f"class(num|count|dim)|(out|output){_DIM}|(d|dim)out|outputs", (Role.CLASSES, Role.WIDTH)),
    ("batch(size)?|bs", (Role.BATCH,)),
    (
        f"p?{_SITE}*(dropout|drop|pdrop|droppath|pathdrop|stochasticdepth|dpr){_SITE}?(rate|prob|probability|ratio|p)?"
        "|(attn|proj|mlp)?p",
        (Role.DROPOUT,),
    ),
)
_SCOPE = re.compile("^(vit|vision|visual|encoder|enc|transformer|backbone|tr)")
_FORMS = {
    Role.IMAGE: (Role.IMAGE, Role.IMAGE_PAIR, Role.CHW, Role.HWC),
    Role.CHW: (Role.CHW, Role.HWC),
    Role.PATCH: (Role.PATCH, Role.PATCH_PAIR),
    Role.GRID: (Role.GRID, Role.GRID_PAIR),
}
_LENGTHS = {Role.IMAGE_PAIR: 2, Role.PATCH_PAIR: 2, Role.GRID_PAIR: 2, Role.CHW: 3, Role.HWC: 3}
_SETTABLE = {Role.IMAGE, Role.PATCH, Role.WIDTH, Role.DEPTH, Role.HEADS, Role.HIDDEN}  # even if the default is None
_MOST_CHANNELS = 16  # a default above this is a width, where the name allows both
_LEAST_WIDTH = 8  # a default below this is a ratio or a count


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def spellings(path: Path) -> tuple[str, str, str]:
    """In lower case and without underscores: with the name of its group, alone, and without a prefix such as `vit_`."""
    return _plain("".join(path[-2:])), _plain(path[-1]), _SCOPE.sub("", _plain(path[-1]))


@cache
def meanings(path: Path) -> tuple[Role, ...]:
    """What a name may mean, likeliest first. The key `size` of a group `patch` is read as `patch_size`."""
    return next((roles for name in spellings(path) for pattern, roles in _TABLE if re.fullmatch(pattern, name)), ())


def settled(path: Path) -> bool:
    """Whether a name has only one meaning."""
    roles = set(meanings(path))
    return len(roles) == 1 or (bool(roles) and roles <= IMAGE)


def is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def roles_for(path: Path, example: Any) -> list[Role]:
    """The meanings of a name that suit its default or given value."""
    roles = dict.fromkeys(form for role in meanings(path) for form in _FORMS.get(role, (role,)))
    roles.pop(Role.OTHER, None)
    return [role for role in roles if example is REQUIRED or _suits(role, example, path)]


def is_usual(role: Role, value: Any) -> bool:
    """Whether a value is one that people give to an argument with this role."""
    if not is_whole(value):
        return True
    squares = {Role.PATCH_COUNT: [value], Role.TOKEN_COUNT: [value - 1], Role.PIXELS: [value, value / 3]}
    if role in squares:
        return any(number >= 4 and (number**0.5).is_integer() for number in squares[role])
    return {Role.PATCH: value <= 64, Role.GRID: value <= 32, Role.IMAGE: value >= 8}.get(role, True)


def _suits(role: Role, value: Any, path: Path) -> bool:
    sure = settled(path)
    if value is None:  # mostly "work it out from the others", or "no head"
        return role is meanings(path)[0] and role in _SETTABLE
    if role in (Role.DROPOUT, Role.RATIO):
        return isinstance(value, int | float) and not isinstance(value, bool) and (value < 1) == (role is Role.DROPOUT)
    if role in _LENGTHS:
        if not isinstance(value, tuple | list) or len(value) != _LENGTHS[role] or not all(map(is_whole, value)):
            return False
        return {Role.CHW: value[0] <= value[-1], Role.HWC: value[0] > value[-1]}.get(role, True)
    if not is_whole(value):
        return False
    if role is Role.CHANNELS:
        return sure or value <= _MOST_CHANNELS
    return value >= _LEAST_WIDTH or role not in (Role.WIDTH, Role.HIDDEN) or (sure and role is Role.WIDTH)


_EVIDENT: tuple[tuple[str, Any], ...] = (
    ("device", "cpu"),
    (".*bias|(use|with)?(cls|class)token|iscls(token)?|(norm|batch)first|prenorm", True),
    (".*eps(ilon)?", 1e-6),
    ("init(ializer)?(range|std)", 0.02),
    ("lr|learningrate|weightdecay", 1e-3),
    (".*drop.*", 0.0),
    ("pool(ing)?(type)?", "cls"),
    ("classifier", "token"),
    ("(hidden)?act(ivation)?", "gelu"),
    ("act(ivation)?(layer|class|cls)", nn.GELU),
    ("normlayer", nn.LayerNorm),
    ("qkscale|representationsize", None),
    ("(use|is|has|with|return|output|enable)(?!.*(dim|size)).+|pretrained|vis|verbose|debug|distilled", False),
)


def evident(path: Path, slot: Slot) -> Any:
    """A value for an argument that is not a size, if its name or type makes one plain; otherwise REQUIRED."""
    values = (value for pattern, value in _EVIDENT if re.fullmatch(pattern, _plain(path[-1])))
    return next(values, False if slot.annotation is bool else REQUIRED)
