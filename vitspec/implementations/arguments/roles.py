"""The meanings that an argument can have: a `Role` if it is a size, and a `Sets` if it is an option."""

from enum import Enum, auto


class Role(Enum):
    """What an argument is taken to be, so that a drawn size can give it a value."""

    IMAGE = auto()  # one side
    IMAGE_PAIR = auto()
    IMAGE_HEIGHT = auto()
    IMAGE_WIDTH = auto()
    CHW = auto()
    HWC = auto()
    PATCH = auto()  # one side, in pixels
    PATCH_PAIR = auto()
    PATCH_HEIGHT = auto()
    PATCH_WIDTH = auto()
    GRID = auto()  # patches along one side
    GRID_PAIR = auto()
    PATCH_COUNT = auto()
    TOKEN_COUNT = auto()  # patches and a class token
    PIXELS = auto()  # numbers in one patch
    CHANNELS = auto()
    WIDTH = auto()
    DEPTH = auto()
    HEADS = auto()
    HEAD_SIZE = auto()
    INNER = auto()  # heads x head size
    HIDDEN = auto()
    RATIO = auto()
    CLASSES = auto()
    BATCH = auto()
    DROPOUT = auto()
    OTHER = auto()  # the name is also used for something that is no size of a ViT
    # The rest belong to models with time, windows, stages, a mask or a decoder.
    FRAMES = auto()
    TUBELET = auto()  # frames in one patch
    VOLUME = auto()  # frames, height and width
    TUBE = auto()  # the same of one patch
    LENGTH = auto()  # of a signal
    WINDOW = auto()  # one side, in tokens
    SHIFT = auto()
    KEY_POOLING = auto()
    STAGE_COUNT = auto()
    PER_STAGE = auto()  # any other list with an entry for each stage
    CHOSEN_BLOCKS = auto()  # the indices of those that differ, as global ones do
    TAPS = auto()  # the indices of the blocks that a head reads
    MASK_RATIO = auto()  # which is read, and never drawn
    SIDE_WIDTH = auto()  # of a decoder or a neck
    SIDE_HIDDEN = auto()
    SIDE_HEADS = auto()
    SIDE_DEPTH = auto()


IMAGE = {Role.IMAGE, Role.IMAGE_PAIR, Role.IMAGE_HEIGHT, Role.IMAGE_WIDTH, Role.CHW, Role.HWC, Role.VOLUME, Role.LENGTH}
PATCH = {Role.PATCH, Role.PATCH_PAIR, Role.PATCH_HEIGHT, Role.PATCH_WIDTH, Role.TUBE}
GRID = {Role.GRID, Role.GRID_PAIR, Role.PATCH_COUNT, Role.TOKEN_COUNT}
WIDTHS = {Role.WIDTH, Role.HEADS, Role.HEAD_SIZE, Role.INNER}
CLIP = {Role.FRAMES, Role.TUBELET, Role.VOLUME, Role.TUBE}
INDICES = {Role.CHOSEN_BLOCKS, Role.TAPS}
SIDES = {Role.SIDE_WIDTH, Role.SIDE_HIDDEN, Role.SIDE_HEADS, Role.SIDE_DEPTH}
STRUCTURE = IMAGE | PATCH | GRID | WIDTHS | CLIP | {Role.DEPTH, Role.WINDOW}


class Sets(Enum):
    """What an option sets, in the words of a finding."""

    HIDDEN = "MLP width"
    RATIO = "MLP ratio"
    QKV_BIAS = "bias on queries and values"
    QUERY_BIAS = "bias on queries"
    VALUE_BIAS = "bias on values"
    PROJECTION_BIAS = "bias on the attention output"
    MLP_BIAS = "bias in the MLP"
    ANY_BIAS = "bias"
    QK_NORM = "norm on queries and keys"
    HAS_LAYER_SCALE = "LayerScale"
    LAYER_SCALE = "start of LayerScale"
    EPS = "eps"
    ACTIVATION = "activation"
    NORM = "kind of norm"
    DROPOUT = "dropout"
    DROP_PATH = "stochastic depth"
    PATCH_DROPOUT = "patch dropout"
