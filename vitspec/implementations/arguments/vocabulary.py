"""What the names of arguments mean in public ViT code. These are guesses, for calibration to confirm.

`NAMES` is the one table of whole names. A name's row is the first that matches it, and holds all that the name can
mean: as a size of a plain ViT, as a size of a family, as a list with an entry for each stage, and as an option. To
teach vitspec a name, add it to a row or add a row.

Below the table are the hints that one word gives wherever it stands in a name, such as `bias` or `pretrain`.
"""

import re
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from torch import nn

from vitspec.implementations.arguments.roles import IMAGE, Role, Sets
from vitspec.implementations.arguments.signature import REQUIRED, ArgumentSlot, Path


@dataclass(frozen=True)
class NameRow:
    """The meanings of the names that match a pattern, in lower case and without underscores."""

    example: str  # a test holds that no earlier row takes it
    pattern: str
    sizes: tuple[Role, ...] = ()  # in a plain ViT, likeliest first
    _: KW_ONLY
    family: Role | None = None  # in a model with time, windows, stages or a mask
    per_stage: Role | None = None  # if its value is a list. Lists of widths, heads and depths need no entry here
    options: tuple[Sets, ...] = ()  # the type of its value picks one
    is_of_training: bool = False  # a constructor that takes it also sets up the optimiser


_IMG = "(image|img|im|input|in|pic|picture|frame)"
_DIM = "(dim|dims|dimension|dimensions|size|sz|d|width|features|channels|units|len|length)"
_EMB = "(embed|emb|embd|embedding|embeddings|embedded|embeding|model|token|latent|feature|feat|patchembed(ding)?)"
_HID = "(hidden|hid|hiddens)"
_MLP = "(mlp|ff|ffn|ffw|fc|feedforward|forward|intermediate|inter|pwff|dense)"
_SITE = (
    "(attn|att|attention|probs|weights|proj|projection|emb|embd|embed|embedding|pos|hidden|mlp|ff|ffn|forward|"
    "feedforward|resid|residual|blk|block|head|classifier|out|output|msa|mha|fc|linear)"
)
_RATE = "(rate|prob|probability|ratio|p)"
_TIME = "(frames?|temporal|time|t|slices?)"
_BLOCKS = "(blocks?|blks?|layers?)"
_INDICES = "(indexes|indices|index|idxs?|ids)"
_USE = "(use|with|has|add)?"


def _count(things: str) -> str:
    return f"(num|n|nb|no|nr|numberof|numof|noof|number)?({things})(num|nums|count|number)?"


NAMES = (
    # The image and its patches
    NameRow("input_shape", f"chw|{_IMG}(shape|chw)", (Role.CHW, Role.IMAGE)),
    NameRow("image_height", f"{_IMG}(height|h|rows|sizeh)|height", (Role.IMAGE_HEIGHT,)),
    NameRow("image_width", f"{_IMG}(width|w|cols|sizew)", (Role.IMAGE_WIDTH,)),
    NameRow("input_size", "(input|in)(size|sz)", (Role.IMAGE, Role.PIXELS, Role.CHANNELS, Role.WIDTH)),
    NameRow("input_dim", "(input|in)(dim|dims|d|features)", (Role.CHANNELS, Role.PIXELS, Role.IMAGE, Role.WIDTH)),
    NameRow(
        "img_size",
        f"(input)?{_IMG}(size|sizes|sz|dim|dims|res|resolution|side|hw|len|length)|resolution|cropsize",
        (Role.IMAGE,),
    ),
    NameRow("patch_size", "patch(es)?(size|sizes|sz|shape|res|resolution|side|hw|len|length)|psize|psz", (Role.PATCH,)),
    NameRow("patch_height", "patch(height|h)", (Role.PATCH_HEIGHT,)),
    NameRow("patch_width", "patch(width|w)", (Role.PATCH_WIDTH,)),
    NameRow("patch_dim", "patch(dim|dims)", (Role.PATCH, Role.PIXELS, Role.WIDTH)),
    NameRow("patch", "patch|patches", (Role.PATCH, Role.GRID, Role.PATCH_COUNT)),
    NameRow("kernel_size", "kernel(size)?|tile(size)?|(patch)?stride|ps", (Role.PATCH, Role.OTHER)),
    NameRow("grid_size", "grid(size)?|(num|n)?patchesper(side|row|dim|axis)", (Role.GRID, Role.PATCH)),
    NameRow(
        "num_patches",
        _count("patch|patches") + "|maxpatches|maxnumpatches",
        (Role.PATCH_COUNT, Role.GRID, Role.TOKEN_COUNT),
    ),
    NameRow("num_tokens", "(num|n)(tokens|positions)", (Role.TOKEN_COUNT, Role.PATCH_COUNT)),
    NameRow("seq_len", "(max)?seq(uence)?(len|length)", (Role.TOKEN_COUNT, Role.PATCH_COUNT), family=Role.LENGTH),
    NameRow("channels", "channels", (Role.CHANNELS, Role.WIDTH), per_stage=Role.WIDTH),
    NameRow("channel", "channel", (Role.CHANNELS, Role.WIDTH)),
    NameRow(
        "in_chans",
        _count(f"{_IMG}?(channels?|chans?|chs?|colou?rs|bands)") + f"|{_IMG}(c|planes)|cin|nc|channelsin",
        (Role.CHANNELS,),
    ),
    # Heads
    NameRow("num_heads", _count("(attention|attn|att|mha|msa)?heads?") + "|nh", (Role.HEADS,)),
    NameRow("num_kv_heads", "(num|n)(kv|keyvalue)heads?", (Role.HEADS, Role.OTHER)),
    NameRow("dim_head", f"(attention|attn|per)?head{_DIM}|(dim|d|size)(per)?heads?", (Role.HEAD_SIZE,)),
    NameRow("base_dims", "(base|head)(dims|sizes)", per_stage=Role.HEAD_SIZE),
    NameRow(
        "d_k", "(d|dim)(k|v|q|kv|qk|key|value)|(k|v|q|qk|kv|key|value|query)(dim|size)", (Role.HEAD_SIZE, Role.INNER)
    ),
    NameRow("inner_dim", "(inner|attn|attention|qkv)(dim|size)", (Role.INNER, Role.HIDDEN)),
    # Depth. A name in the singular is a part of the model, and no count.
    NameRow("block", "layer|block", per_stage=Role.DEPTH),
    NameRow("encoder", "encoder"),
    NameRow("num_encoder_blocks", "(num|n)encoderblocks", (Role.DEPTH,), family=Role.STAGE_COUNT),
    NameRow(
        "num_layers",
        "depth|" + _count("(hidden|encoder|enc|transformer|attention)?(layers?|lyrs?|blocks?|blks?)|encoders?"),
        (Role.DEPTH,),
    ),
    NameRow(
        "depths", f"(stages?)?depths?|stages|(num|n)?{_BLOCKS}(perstage|nums?)?|stage{_BLOCKS}", per_stage=Role.DEPTH
    ),
    NameRow("num_stages", "(num|n)(stages?|levels?)", family=Role.STAGE_COUNT),
    # The widths of the MLP and of the stream
    NameRow(
        "mlp_ratio",
        f"({_MLP}|{_HID})*(ratio|mul|mult|multiplier|expansion|expand)(factor|ratio|rate)?|{_MLP}(factor|scale)",
        (Role.RATIO,),
    ),
    NameRow("mlp_dim", "(mlp|ff|ffn|intermediate)(dims?|size)", (Role.HIDDEN,), per_stage=Role.SIDE_HIDDEN),
    NameRow("mlp_sizes", "(mlp|ff|ffn|intermediate)sizes", per_stage=Role.SIDE_HIDDEN),
    NameRow(
        "dim_feedforward",
        f"{_MLP}(num)?{_HID}?{_DIM}|{_MLP}(num)?{_HID}|(dim|d|n|{_HID}){_MLP}{_DIM}?|ninner",
        (Role.HIDDEN,),
    ),
    NameRow(
        "embed_dim",
        f"(embed|emb|embd|embedding|embeddings|model){_DIM}|(d|dim|n)(model|embed|emb|embd|embedding)",
        (Role.WIDTH,),
    ),
    NameRow(
        "dim",
        f"{_EMB}{_DIM}?|dim|d|width|ninp|dimension|(num|n)?features|(proj|projection)dim",
        (Role.WIDTH, Role.HIDDEN),
    ),
    NameRow("hidden_size", f"{_HID}(size|d)|(num|n)?{_HID}", (Role.WIDTH, Role.HIDDEN)),
    NameRow("hidden_dims", "hidden(dims|channels)", (Role.HIDDEN, Role.WIDTH), per_stage=Role.WIDTH),
    NameRow("hidden_dim", f"{_HID}{_DIM}|(d|dim){_HID}|hdim", (Role.HIDDEN, Role.WIDTH)),
    NameRow("hidden_sizes", "(stage|embed|embedding|hidden)?(dims|sizes|widths|channels)", per_stage=Role.WIDTH),
    # The output and the batch
    NameRow(
        "num_classes",
        _count("(out|output)?(classes|labels|categories|targets)") + "|(num|n)(class|cls|outputs?|out)",
        (Role.CLASSES,),
    ),
    NameRow("out_dim", f"class(num|count|dim)|(out|output){_DIM}|(d|dim)out|outputs", (Role.CLASSES, Role.WIDTH)),
    NameRow("batch_size", "batch(size)?|bs", (Role.BATCH,)),
    # Windows and chosen blocks
    NameRow(
        "window_size",
        "(attn|attention|local)?(window|win)(s|sizes?|sz|shape)?|wss?|partitionsize",
        family=Role.WINDOW,
    ),
    NameRow("shift_size", "(window)?shift(s|sizes?)?", family=Role.SHIFT),
    NameRow(
        "sr_ratios",
        "(sr|(spatial|sequence)reduction|kv|kvpool)(ratios?|strides?)|reductionratios?",
        family=Role.KEY_POOLING,
    ),
    NameRow(
        "global_attn_indexes",
        f"(global|full|window|windowed|local|residual)(attn|att|attention)?({_BLOCKS}{_INDICES}?|{_INDICES})",
        family=Role.CHOSEN_BLOCKS,
    ),
    NameRow(
        "out_indices",
        "(out|output|feature|features|hook|tap|extract|intermediate|return|select|selected|skip)"
        f"({_BLOCKS}{_INDICES}?|{_INDICES})|deepstack[a-z]*{_INDICES}|hooks|taps",
        family=Role.TAPS,
    ),
    NameRow("mask_ratio", "(patch|token)?mask(ing|ed)?(ratio|rate|prob|fraction|frac)", family=Role.MASK_RATIO),
    # Clips and signals
    NameRow(
        "num_frames",
        "(num|n|nb|all|max|input)?frames|framecount|(clip|video)(len|length|frames)|(temporal|time)(size|len|length)"
        "|(num|n)(frame|slices)",
        family=Role.FRAMES,
    ),
    NameRow(
        "tubelet_size",
        f"tube(let)?s?(size|len|length|depth|frames|t)?|{_TIME}patch(size)?|patch(size)?{_TIME}"
        "|framesper(patch|tubelet)",
        family=Role.TUBELET,
    ),
    NameRow("image_patch_size", "(image|img|spatial|space)patch(size)?", family=Role.PATCH),
    NameRow(
        "signal_length",
        "(max)?(signal|series|input|context|audio|wave|sample|window)?(len|length)"
        "|(seq|sequence|signal|series)size|(num|n)?(samples|timesteps|points)",
        family=Role.LENGTH,
    ),
    # Rates
    NameRow(
        "dropout",
        f"p?{_SITE}*(dropout|drop|pdrop|droppath|pathdrop|stochasticdepth|dpr){_SITE}?{_RATE}?|(attn|proj|mlp)?p",
        (Role.DROPOUT,),
    ),
    NameRow("patch_dropout", f"(patch|token)drop(out)?{_RATE}?", options=(Sets.PATCH_DROPOUT,)),
    # Options
    NameRow("qkv_bias", f"{_USE}(qkv|qv|inproj)bias", options=(Sets.QKV_BIAS,)),
    NameRow("query_bias", f"{_USE}(q|query)bias", options=(Sets.QUERY_BIAS,)),
    NameRow("value_bias", f"{_USE}(v|value)bias", options=(Sets.VALUE_BIAS,)),
    NameRow(
        "proj_bias",
        f"{_USE}(attn|attention)?(out|o|output)?proj(ection)?bias|{_USE}(attn|attention)?outbias",
        options=(Sets.PROJECTION_BIAS,),
    ),
    NameRow("mlp_bias", f"{_USE}(mlp|ffn?|feedforward)bias", options=(Sets.MLP_BIAS,)),
    NameRow("bias", f"{_USE}(attn|attention|linear)?bias", options=(Sets.ANY_BIAS,)),
    NameRow("qk_norm", f"{_USE}qk(layer|rms)?norm", options=(Sets.QK_NORM,)),
    NameRow("layer_scale", "layerscale", options=(Sets.HAS_LAYER_SCALE, Sets.LAYER_SCALE)),
    NameRow("use_layer_scale", f"{_USE}layerscale", options=(Sets.HAS_LAYER_SCALE,)),
    NameRow("init_values", "initvalues|(init)?(layerscale|ls)(init)?(values?)?", options=(Sets.LAYER_SCALE,)),
    NameRow("layer_norm_eps", "((layer|rms)?norm|ln)?eps(ilon)?", options=(Sets.EPS,)),
    NameRow(
        "act_layer",
        "(hidden|mlp|ffn?)?(act|activation|nonlinearity)(layer|fn|func|function|class|cls|type|name)?",
        options=(Sets.ACTIVATION,),
    ),
    NameRow("norm_layer", "norm(layer|fn|class|cls)?", options=(Sets.NORM,)),
    NameRow("learning_rate", "lr|learningrate|betas?|weightdecay|labelsmoothing", is_of_training=True),
)
_UNKNOWN = NameRow("", "")

# Hints. They cut across the rows, since `qkv_bias`, `head_bias` and `any_new_bias` all end in the same word.
_SCOPE = re.compile("^(vit|vision|visual|encoder|enc|transformer|backbone|tr)")
SIDE_PREFIX = re.compile("(decoder|dec|neck|fusion|fpn)(.+)")  # the rest is looked up as a name of its own
OF_PIXELS = re.compile(".*(mean|std)")
DROP_PATH = re.compile("droppath|pathdrop|stochasticdepth|dpr")
# Any other name may as well mean the head, the stem or the optimiser. LayerScale's start may go into a norm's gain.
ONLY_BLOCKS = re.compile(
    "actlayer|.*(qkv|qk|ff|feedforward|intermediate|hidden(act|ratio)|mlp(ratio|act|bias)|norm|ln).*"
)
# Switching these on would download, compile or look for a GPU; the others only concern logs and files.
NOT_OF_THE_MODEL = re.compile(".*(pretrain|download|compile|cuda|gpu|device|dtype|verbose|debug|path$|url|file).*")
# These five read a name with its underscores.
OF_THE_INPUT = re.compile("clip|video|volume|img|image|input")  # at its start
CONFIG = re.compile(r"(.*_)?(config|configs|configuration|cfg|conf|args|opts?|options|h?params|hps?|settings|kwargs)")
ON_ATTENTION = re.compile("att(n|ention|_)")
BESIDE_ATTENTION = re.compile("proj|(?<!drop)out|mlp|ff|hidden|resid|emb|pos")
IN_HEAD = re.compile("head|classifier|fc|(?<!drop)out")
# Values for required arguments that are no sizes. The first match counts.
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

# The forms in which a size can be passed. The value's type picks one.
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


def normalised(name: str) -> str:
    """Put a name in lower case, and drop its underscores."""
    return re.sub("[^a-z0-9]", "", name.lower())


def bare_name(path: Path) -> str:
    """Return an argument's normalised name without a prefix such as `vit_` or `encoder_`."""
    return _SCOPE.sub("", normalised(path[-1]))


def spellings(path: Path) -> tuple[str, str, str]:
    """Return the names that an argument is looked up by: joined to that of its group, alone, and bare."""
    return normalised("".join(path[-2:])), normalised(path[-1]), bare_name(path)


@cache
def row_for(name: str) -> NameRow:
    """Return the row of a normalised name. An unknown name gets a row that means nothing."""
    for row in NAMES:
        if re.fullmatch(row.pattern, name):
            return row
    return _UNKNOWN


@cache
def row_of(path: Path) -> NameRow:
    """Return the row of an argument's bare name."""
    return row_for(bare_name(path))


@cache
def meanings(path: Path) -> tuple[Role, ...]:
    """List the sizes of a plain ViT that an argument may be, likeliest first.

    The key `size` of a group `patch` is read as `patch_size`.
    """
    for name in spellings(path):
        if row_for(name).sizes:
            return row_for(name).sizes
    return ()


def settled(path: Path) -> bool:
    """Tell whether an argument's name has only one meaning. The forms of an image count as one."""
    roles = set(meanings(path))
    return len(roles) == 1 or (bool(roles) and roles <= IMAGE)


def roles_for(path: Path, example: Any) -> list[Role]:
    """List the meanings of an argument's name that suit its default or given value."""
    roles: list[Role] = []
    for meaning in meanings(path):
        for role in _FORMS.get(meaning, (meaning,)):
            if role is Role.OTHER or role in roles:
                continue
            if example is REQUIRED or _suits(role, example, path):
                roles.append(role)
    return roles


def _suits(role: Role, value: Any, path: Path) -> bool:
    """Tell whether a value has the type, and roughly the size, that a role calls for."""
    if value is None:  # mostly "work it out from the others", or "no head"
        return role is meanings(path)[0] and role in _SETTABLE
    if role is Role.DROPOUT:
        return is_number(value) and bool(value < 1)
    if role is Role.RATIO:
        return is_number(value) and not value < 1
    if role in _LENGTHS:
        if not are_whole(value) or len(value) != _LENGTHS[role]:
            return False
        if role is Role.CHW:
            return value[0] <= value[-1]
        if role is Role.HWC:
            return value[0] > value[-1]
        return True
    if not is_whole(value):
        return False
    if role is Role.CHANNELS:
        return settled(path) or value <= _MOST_CHANNELS
    if role is Role.WIDTH:
        return settled(path) or value >= _LEAST_WIDTH
    if role is Role.HIDDEN:
        return value >= _LEAST_WIDTH
    return True


def is_usual(role: Role, value: Any) -> bool:
    """Tell whether a value is one that people give to an argument with this role."""
    if not is_whole(value):
        return True
    match role:
        case Role.PATCH_COUNT:
            return _is_square(value)
        case Role.TOKEN_COUNT:
            return _is_square(value - 1)
        case Role.PIXELS:
            return _is_square(value) or _is_square(value / 3)
        case Role.PATCH:
            return value <= 64
        case Role.GRID:
            return value <= 32
        case Role.IMAGE:
            return value >= 8
    return True


def _is_square(number: int | float) -> bool:
    return number >= 4 and (number**0.5).is_integer()


def evident(path: Path, slot: ArgumentSlot) -> Any:
    """Return a value for an argument that is not a size, if its name or type makes one plain, and else REQUIRED."""
    name = normalised(path[-1])
    for pattern, value in _EVIDENT:
        if re.fullmatch(pattern, name):
            return value
    if slot.annotation is bool:
        return False
    return REQUIRED


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_whole(value: Any) -> bool:
    """Tell whether a value is a positive int."""
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def is_list(value: Any) -> bool:
    return isinstance(value, tuple | list)


def are_whole(value: Any) -> bool:
    """Tell whether a value is a list or tuple of one or more positive ints."""
    return is_list(value) and bool(value) and all(map(is_whole, value))
