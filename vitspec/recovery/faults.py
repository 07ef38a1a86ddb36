"""The measurements that no spec can express, such as heads that are split across tokens.

Outside a core, each ends the reading of its part, in a `Faulty`. It holds what was measured and no more: the rules in
conformance/ say which clause it breaks, and in what words. A family of them is one type, with an enum that tells its
members apart.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from vitspec.recovery.fitting.linear import Misalignment
from vitspec.recovery.measurements import Fault

# From the image to the first block


class Patching(Enum):
    UNSHARED = auto()  # the tiles do not all go through one projection
    REGROUPED = auto()  # after it, a token holds features of several patches


@dataclass(frozen=True, eq=False)
class WrongPatches(Fault):
    how: Patching


@dataclass(frozen=True, eq=False)
class ScatteredPatch(Fault):
    """The pixels of the first patch token are no tile."""

    values: int  # how many it reads
    span: tuple[int, ...]  # of the smallest box around them
    channels_read: int
    channels: int


@dataclass(frozen=True, eq=False)
class UnreadPixels(Fault):
    unread: int
    pixels: int
    tile: tuple[int, ...] | None  # None if padding has shifted the tiles


# Attention


class Heads(Enum):
    SLICED_INPUT = auto()  # each projects only its own slice of a token
    SPLIT_ACROSS_TOKENS = auto()
    VALUES_OF_OTHER_TOKENS = auto()  # than those whose keys made the weights
    VALUES_OF_OTHER_HEADS = auto()  # keys and values are shared among the heads in different ways
    POOLED = auto()  # they are summed or averaged
    MERGED_ACROSS_TOKENS = auto()


@dataclass(frozen=True, eq=False)
class MiswiredHeads(Fault):
    how: Heads
    next_reads: Misalignment | None = None  # what the layer after the heads reads, if they are merged across tokens


@dataclass(frozen=True, eq=False)
class MisplacedScale(Fault):
    """A plain factor lies behind the softmax."""

    on: Literal["values", "output"]
    factor: float


class Weights(Enum):
    """How attention weights differ from a softmax of the logits over the keys."""

    OVER_HEADS = auto()  # or over an axis of length 1
    OVER_QUERIES = auto()
    SCALED_AFTERWARDS = auto()  # those of all queries have one sum, which is not 1
    CHANGED_AFTERWARDS = auto()
    NOT_NORMALISED = auto()
    SOFTMAX_TWICE = auto()
    UNEVEN_FACTORS = auto()  # fixed ones on the logits, which differ by head or by token
    BARE_LOGITS = auto()  # no function at all stands between the logits and the values


@dataclass(frozen=True, eq=False)
class NoSoftmax(Fault):
    how: Weights
    total: float = 1.0  # of the first query's weights


class Rotary(Enum):
    PAIRINGS_DIFFER = auto()  # between the queries and the keys
    NO_ROTATION = auto()  # a pair of features is mixed in some other way


@dataclass(frozen=True, eq=False)
class WrongRotation(Fault):
    how: Rotary


@dataclass(frozen=True, eq=False)
class WindowFault(Fault):
    """The base of the faults in windows. Behind one of these, the tokens cannot be followed to the branch's end."""


class Window(Enum):
    CUT_INTO_NO_RECTANGLE = auto()
    MASKED_INTO_NO_RECTANGLE = auto()
    MASK_OF_OTHER_WINDOWS = auto()
    MASKED_WHERE_NO_EDGE_RUNS = auto()
    ACROSS_AN_EDGE = auto()


@dataclass(frozen=True, eq=False)
class MisshapenWindow(WindowFault):
    how: Window
    grid: tuple[int, ...]
    patch: tuple[int, ...]  # the place of the first one whose window it is
    far_patch: tuple[int, ...] = ()  # one that it attends to, if the window lies across an edge


@dataclass(frozen=True, eq=False)
class MisdeliveredResult(WindowFault):
    """At the branch's sum, a patch gets the result of another."""

    patch: tuple[int, ...]  # its place
    source: tuple[int, ...] | None  # the place of the other; None for the padding


class Return(Enum):
    PATCHES_MOVED = auto()  # on the map that follows the windows
    PADDING_KEPT = auto()  # and as many patches are cut off


@dataclass(frozen=True, eq=False)
class UnreturnedWindows(WindowFault):
    how: Return


# Cores


class Apart(Enum):
    """Why a core that has no table and no spatial step tells its tokens apart."""

    SCRAMBLED = auto()  # a reshape deals the features of a token out to others
    UNEXPLAINED = auto()


@dataclass(frozen=True, eq=False)
class TokensApart(Fault):
    how: Apart
    error: float  # between the result for shuffled patches, and the shuffled result


@dataclass(frozen=True, eq=False)
class UnheardPatches(Fault):
    """In a core, every patch is heard by all the others, except for some that are heard by none."""

    unheard: int
    patches: int


# What reaches the output


class Cut(Enum):
    """Where the way from the image to the output is cut."""

    IMAGE_UNUSED = auto()
    SELF_ONLY = auto()  # each token's only score is with itself
    WEIGHTS_SUMMED = auto()  # by themselves, before they meet the values


@dataclass(frozen=True, eq=False)
class CutOff(Fault):
    how: Cut


@dataclass(frozen=True, eq=False)
class LostPatches(Fault):
    """Some patch tokens do not arrive at the first block."""

    lost: int
    patches: int


@dataclass(frozen=True, eq=False)
class UnusedAttention(Fault):
    """Attention is computed, and no output depends on any."""


# Branches


@dataclass(frozen=True, eq=False)
class MisreadStream(Fault):
    """The first layer of a branch does not get each token of the stream whole."""

    arrived: int  # how many tokens it gets anything of
    tokens: int
    reads: Misalignment


class NormPlace(Enum):
    """Where a norm was looked for. The values name the places, as they end the phrase "a norm ..."."""

    BEFORE_PATCH_PROJECTION = "before the patch projection"
    AFTER_PATCH_PROJECTION = "after the patch projection"
    BEFORE_ATTENTION = "before the attention"
    ON_QUERIES_OR_KEYS = "on queries or keys"
    AFTER_HEADS = "between attention and its projection"
    BEFORE_MLP = "before the MLP"
    INSIDE_MLP = "inside the MLP"
    AFTER_BLOCKS = "after the last block"


class Statistics(Enum):
    """What a step that is plainly meant as a norm divides by."""

    OF_THE_BATCH = auto()
    ACROSS_TOKENS = auto()
    ACROSS_HEADS = auto()
    KEEP_THE_SCALE = auto()  # a larger input gives another output


@dataclass(frozen=True, eq=False)
class WrongNorm(Fault):
    statistics: Statistics
    place: NormPlace


@dataclass(frozen=True, eq=False)
class PartlyNormalised(Fault):
    """Some of q, k and v are made from the normalised stream, and the others from the raw one."""


class Sum(Enum):
    MULTIPLIED = auto()
    OLDER_IN_PLACE_OF_STREAM = auto()
    OLDER_AS_WELL = auto()
    NORMED_AS_WELL = auto()
    STREAM_SCALED = auto()  # feature by feature
    STREAM_PERMUTED = auto()
    STREAM_CHANGED = auto()  # in any other way
    BRANCH_TWICE = auto()


@dataclass(frozen=True, eq=False)
class WrongSum(Fault):
    how: Sum


class Layers(Enum):
    """How an MLP differs from a linear layer, an activation or a gate, and a linear layer."""

    SINGLE_LAYER = auto()
    ACROSS_TOKENS = auto()  # its second layer reads pieces of several
    HALVES_ADDED = auto()  # where a gate multiplies them
    ACTIVATION_TWICE = auto()
    ACTIVATION_LAST = auto()  # after the last linear layer of any branch


@dataclass(frozen=True, eq=False)
class WrongMlp(Fault):
    how: Layers
    activation: str = ""  # the name of the one that comes twice, or last


# Tokens on the grid


class Move(Enum):
    """The step in which tokens lose their places."""

    TOKENS_TO_MAP = auto()  # one place of the map holds pieces of several tokens
    MAP_TO_TOKENS = auto()  # one token holds pieces of several places
    TRANSPOSED = auto()  # onto a map of `grid`
    REORDERED = auto()  # likewise, in any other order
    JOINED = auto()  # with the channels of a map that is laid out in another way
    COMBINED = auto()  # element by element, with such a map
    SPREAD = auto()  # each over a cell of `grid`
    ENLARGED = auto()  # by copies, from a map of `grid`
    PREFIX_ON_GRID = auto()  # in the place of `count` patches
    DROPPED = auto()  # `count` of a map of `grid`
    PREFIX_RETURNED = auto()  # in the place of a patch
    RETURNED = auto()  # as a map of `grid`
    QUERY_BIAS = auto()  # a term of the logits that is made from the queries does not go by offsets
    LOSS_ON_KEPT = auto()  # a masked autoencoder's loss is over the patches that it has seen


@dataclass(frozen=True, eq=False)
class Misplaced(Fault):
    how: Move
    grid: tuple[int, ...] = ()
    count: int = 0


@dataclass(frozen=True, eq=False)
class WrongSides(Fault):
    """Tokens are laid out as a map of other sides than their grid has."""

    grid: tuple[int, ...]
    sides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class WrongMerger(Fault):
    """A merged token is not made of the tokens of one cell."""

    grid: tuple[int, ...]
    read_twice: int
    unread: int
    first: tuple[tuple[int, ...], ...] = ()  # some of the places that the first has, if each token is read once


@dataclass(frozen=True, eq=False)
class WrongRestore(Fault):
    """Patches that were drawn at random do not all go back to their places."""

    wrong: int
    places: int


@dataclass(frozen=True, eq=False)
class PositionByDraw(Fault):
    """Under two random draws that both keep a patch, it gets different positions."""

    patch: int


# The readout


class Output(Enum):
    PARTS_OF_TOKENS = auto()  # some features of many tokens are picked out
    WEIGHED_BY_PLACE = auto()  # in a pooling of the patches
    SOFTMAX_ON_OTHER_AXIS = auto()  # than that of the classes
    SCRAMBLED = auto()  # an axis of the returned tokens runs over both tokens and features


@dataclass(frozen=True, eq=False)
class WrongReadout(Fault):
    how: Output


@dataclass(frozen=True, eq=False)
class PartialPooling(Fault):
    """A mean or a maximum takes several tokens, and some of the patches but not all."""

    pooling: str  # "mean" or "max"
    covered: int
    patches: int
    prefix: int


@dataclass(frozen=True, eq=False)
class UnscaledMean(Fault):
    """A pooling gives each token the same weight, and the weights do not sum to 1."""

    weight: float
    total: float


@dataclass(frozen=True, eq=False)
class SummedHeads(Fault):
    """The results of several classifiers are added with other weights than those of their average."""

    weights: tuple[float, ...]
