"""Every option, declared once.

The keys of `[tool.vitspec]`, pytest's `--vit-*` flags, the flags of the `vitspec` command and the checking of the
Python functions' keywords are all made from these declarations. To add an option, add a field at the end of `Settings`,
and its keyword to the signature of each function of api.py that it names.

The pytest plugin loads this file in every run, so it must import next to nothing.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from vitspec.config import kinds
from vitspec.config.kinds import PathTo, ValueKind

_OF_ONE_MODEL = ("check", "describe", "lock")
_OF_NAMED_MODELS = (*_OF_ONE_MODEL, "diff", "convert")
_ALL_COMMANDS = (*_OF_NAMED_MODELS, "init")
_ALL_FUNCTIONS = ("describe", "assert_conforms", "assert_equivalent", "to_reference", "from_pretrained")


@dataclass(frozen=True)
class RunOption:
    """How an option is spelt, what it accepts, and where it is offered.

    The key "time-limit" is that in pyproject.toml, `--vit-time-limit` in pytest, that or `--time-limit` in a command,
    and `time_limit` in Python.
    """

    key: str
    kind: ValueKind
    help: str | None = None  # without it, the option has no flag
    metavar: str | None = None
    command_help: str | None = None  # where the `vitspec` command words it differently from pytest
    commands: tuple[str, ...] = ("check",)
    functions: tuple[str, ...] = ("assert_conforms",)
    flag_name: str | None = None  # where it is not the key
    keyword_name: str | None = None  # where it is not the key with underscores
    belongs_to: str | None = None  # the key of an option whose every new value puts this one back to its default
    is_replayed: bool = True  # whether the command that replays a finding repeats the flag
    field_name: str = ""  # in `Settings`; it is filled in from there

    @property
    def flag(self) -> str:
        return self.flag_name or self.key

    @property
    def pytest_flag(self) -> str:
        return f"--vit-{self.flag}"

    @property
    def keyword(self) -> str:
        return self.keyword_name or self.key.replace("-", "_")

    def with_default(self, default: Any) -> Any:
        """Make the field of `Settings` that holds this option."""
        if isinstance(default, dict):
            return field(default_factory=default.copy, metadata={RunOption: self})
        return field(default=default, metadata={RunOption: self})


@dataclass(frozen=True)
class Settings:
    """The options for examining one implementation."""

    arguments: Mapping[str, Any] = RunOption(
        "arguments",
        kinds.assignments("a table of constructor arguments"),
        help="A fixed constructor or config argument (repeatable).",
        command_help="A fixed constructor or config argument.",
        metavar="KEY=VALUE",
        flag_name="arg",
        commands=_OF_ONE_MODEL,
        functions=("describe", "assert_conforms", "to_reference", "from_pretrained"),
    ).with_default({})

    examples: int = RunOption(
        "examples", kinds.COUNT, help="How many distinct sizes to draw.", command_help="Sizes to draw.", metavar="N"
    ).with_default(12)

    seed: int = RunOption(
        "seed",
        kinds.SEED,
        help="The seed of every draw.",
        metavar="N",
        commands=("check", "describe", "diff", "convert"),
        functions=("describe", "assert_conforms", "assert_equivalent"),
        is_replayed=False,  # a replay always names the seed of its result
    ).with_default(0)

    device: str = RunOption(
        "device",
        kinds.text('the name of a device, such as "cuda"'),
        help="Where the paths and precision clauses run, such as cuda.",
        command_help="For the paths and precision clauses.",
        metavar="DEVICE",
    ).with_default("cpu")

    strict: bool = RunOption(
        "strict",
        kinds.SWITCH,
        help="Fail on warnings and on waivers no longer needed.",
        command_help="Fail on warnings and unused waivers.",
    ).with_default(False)

    input_shape: tuple[int, ...] | None = RunOption(
        "input",
        kinds.SHAPE,
        help="The shape of one image, clip or signal, where it cannot be worked out.",
        command_help="One image's shape, if it cannot be worked out.",
        metavar="C,H,W",
        keyword_name="input_shape",
        commands=_OF_NAMED_MODELS,
        functions=_ALL_FUNCTIONS,
    ).with_default(None)

    time_limit: float = RunOption(
        "time-limit",
        kinds.amount("seconds"),
        help="For one import, construction or forward pass.",
        metavar="SECONDS",
        commands=_ALL_COMMANDS,
        functions=_ALL_FUNCTIONS,
    ).with_default(120.0)

    memory_limit: float = RunOption(
        "memory-limit",
        kinds.amount("GB"),
        help="Refuse or stop a model that needs more.",
        metavar="GB",
        commands=_ALL_COMMANDS,
        functions=_ALL_FUNCTIONS,
    ).with_default(8.0)

    # The reason for each waived clause, by its id.
    waivers: Mapping[str, str] = RunOption(
        "waive", kinds.WAIVERS, commands=(), functions=("assert_conforms", "to_reference")
    ).with_default({})

    # The reason for each opaque part, by its name or its module's path.
    accept: Mapping[str, str] = RunOption(
        "accept",
        kinds.ACCEPTED_PARTS,
        help="Vouch for an opaque part (repeatable).",
        command_help="Vouch for an opaque part.",
        metavar="PATH=REASON",
        commands=_OF_ONE_MODEL,
        functions=("describe", "assert_conforms"),
    ).with_default({})

    locked: Mapping[str, str | int | float | bool] | None = None  # this implementation's entry in the lock file

    like: str | None = RunOption(
        "like",
        kinds.text('the name of a model, such as "solution.py"', PathTo.CODE),
        help="Fail a model whose architecture is not this one's.",
        command_help="Fail a model of another architecture.",
        metavar="IMPL",
        functions=(),  # the `like` of `assert_conforms` is a second model, which may be a built one
    ).with_default(None)

    in_process: bool = RunOption(
        "in-process",
        kinds.SWITCH,
        help="Run the models in pytest's own process.",
        command_help="Run the model in this process, as a debugger needs.",
        commands=_OF_NAMED_MODELS,
        functions=_ALL_FUNCTIONS,
    ).with_default(False)

    offline: bool = False  # vitspec chose this code and the user did not name it, so it may open no connection

    options: bool = RunOption(
        "options", kinds.SWITCH, help="Also check each flag or choice, changed in turn."
    ).with_default(False)

    is_variation: bool = False  # this run is of a configuration or a flag, and adds to that of the model itself

    call_arguments: Mapping[str, Any] = RunOption(
        "call-arguments",
        kinds.assignments("a table of further arguments of forward"),
        help="A further argument of forward (repeatable).",
        command_help="A further argument of forward.",
        metavar="KEY=VALUE",
        flag_name="call-arg",
        commands=_OF_NAMED_MODELS,
        functions=_ALL_FUNCTIONS,
    ).with_default({})

    call: str | Callable[..., Any] | None = RunOption(
        "call",
        kinds.FUNCTION,
        help="A function(model, images) that makes the call.",
        metavar="FILE.py:FUNCTION",
        commands=_OF_NAMED_MODELS,
        functions=_ALL_FUNCTIONS,
    ).with_default(None)

    weights: str | None = RunOption(
        "weights",
        kinds.text("the name of a checkpoint", PathTo.FILE),
        help="Also run the model, at its own size, on this checkpoint.",
        command_help="Also run the model on this checkpoint.",
        metavar="FILE",
    ).with_default(None)

    weights_key: str | None = RunOption(
        "weights-key",
        kinds.text('a key in the checkpoint, such as "model_ema"'),
        help="Which of several sets of weights in it to take.",
        command_help="Which of several sets of weights in a checkpoint to take, such as model_ema.",
        metavar="KEY",
        belongs_to="weights",
    ).with_default(None)


# These are options of a whole run, so `Settings` has no field for them and an override cannot set them.
IMPLEMENTATIONS = RunOption(
    "implementations",
    kinds.NAMES,
    help="A model to check (repeatable); also spelled --impl.",
    metavar="IMPL",
    flag_name="impl",
    commands=(),  # a command takes its models as plain arguments
    functions=(),
)
JSON = RunOption(
    "json",
    kinds.text("a file name"),
    help="Write the results as JSON.",
    command_help="Write JSON.",
    metavar="FILE",
    functions=(),
)
HTML = RunOption(
    "html",
    kinds.text("a file name"),
    help="Write the results as one self-contained page.",
    command_help="Write one HTML page.",
    metavar="FILE",
    functions=(),
)
HTML_DIR = RunOption(
    "html-dir",
    kinds.text("the name of a folder"),
    help="Write an index, and a page for each model.",
    command_help="Write an index, and a page a model.",
    metavar="DIR",
    functions=(),
)
OVERRIDES = RunOption("overrides", kinds.OVERRIDES, commands=(), functions=())

# The order in which users are shown the keys in each place. A key that is not named comes last, so a new one needs no
# entry here.
_KEY_ORDER = """
    arguments call-arguments call waive accept examples seed device strict input time-limit memory-limit in-process like
"""
PYTEST_ORDER = """
    implementations arguments call-arguments call accept weights weights-key like json html html-dir examples seed
    device strict options
"""
COMMAND_ORDER = """
    arguments accept json html strict examples device seed input time-limit memory-limit in-process options
    call-arguments call weights weights-key like html-dir
"""
REPLAY_ORDER = """
    arguments call-arguments accept examples device input call time-limit memory-limit weights weights-key like strict
    options
"""


def in_order(options: Iterable[RunOption], order: str) -> list[RunOption]:
    """Sort options by a list of keys. Those that it does not name follow, in the order that they had."""
    ranks = {key: rank for rank, key in enumerate(order.split())}
    return sorted(options, key=lambda option: ranks.get(option.key, len(ranks)))


def _declared_in_settings() -> list[RunOption]:
    options = []
    for declared in fields(Settings):
        if RunOption in declared.metadata:
            options.append(replace(declared.metadata[RunOption], field_name=declared.name))
    return options


def _by_key(options: Sequence[RunOption]) -> Mapping[str, RunOption]:
    return {option.key: option for option in options}


MODEL_OPTIONS = _by_key(in_order(_declared_in_settings(), _KEY_ORDER))
ALL_OPTIONS = _by_key([IMPLEMENTATIONS, *MODEL_OPTIONS.values(), JSON, HTML, HTML_DIR, OVERRIDES])
