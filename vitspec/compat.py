"""All that differs between the supported versions of Python and of the libraries. Each entry names the change.

Whatever reads their wording belongs here too, since any release may change that.
"""

import ast
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

from vitspec.errors import VitspecError, one_line, untraceable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["tomllib"]

# From Python 3.12 on, each `sys.settrace` instruments all running code anew.
SETTING_A_TRACE_IS_CHEAP = sys.version_info < (3, 12)

# pytest 8.4 added a flag for this; the variable works in every version.
NO_PLUGIN_AUTOLOAD = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"

# torch tells of these only in the words of a RuntimeError or an AssertionError.
NO_KERNEL = re.compile(
    r"(not implemented for '|Unsupported dtype )(BFloat16|Half)|not support\w* .*on CPU|no rule registered for HOP"
)
NO_CUDA = re.compile(r"not compiled with CUDA|NVIDIA driver|No CUDA GPUs|CUDA driver|'CUDA' backend")
NO_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|CUDA out of memory")
MIXED_DTYPES = re.compile(r"dtype|scalar type|Input type|BFloat16|Half")
# What an operator that is registered for a GPU alone, xformers and Triton say to tensors on the CPU.
GPU_KERNEL = re.compile(
    r"Could not run '[\w:.]+' with arguments from the 'CPU' backend|No operator found for `\w+`"
    r"|cannot be accessed from Triton|\d active drivers"
)
CALLS_NONE = re.compile(r"'NoneType' object (is not callable|has no attribute 'apply')")
FORKED_CUDA = re.compile(r"re-initialize CUDA in forked subprocess")

# How faulthandler words a stack. It writes in ASCII, with escapes for the other characters of a file's name.
_DUMPED_THREAD = "Current thread 0x"
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMPED_LINE = re.compile(r"\s|$|Fatal Python error|Current thread|Thread 0x|Stack \(|Extension modules")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def dumped_frames(log: str) -> list[tuple[str, int, str]]:
    """Return the file, line and function of each frame in the last stack that faulthandler wrote, innermost first."""
    last_stack = log.rpartition(_DUMPED_THREAD)[2]
    frames = []
    for escaped_file, line, function in _DUMPED_FRAME.findall(last_stack):
        file = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), escaped_file)
        frames.append((file, int(line), function))
    return frames


def lines_beside_dumps(log: str) -> list[str]:
    """Return the lines of a process's standard error that faulthandler did not write."""
    return [line for line in log.splitlines() if not _DUMPED_LINE.match(line)]


@contextmanager
def _replaced(holder: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Replace an attribute of a library's module or class while the enclosed code runs."""
    original = getattr(holder, name)
    setattr(holder, name, stand_in)
    try:
        yield
    finally:
        setattr(holder, name, original)


@contextmanager
def warnings_ignored() -> Iterator[None]:
    """Ignore all warnings of the enclosed code. Python 3.11 added `catch_warnings(action=...)`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def check_jax() -> None:
    """Raise unless JAX is new enough. JAX 0.8 added `enable_x64`."""
    jax = import_module("jax")
    if not hasattr(jax, "enable_x64"):
        raise VitspecError(f"vitspec needs JAX 0.8 or newer, not {jax.__version__}. Run: pip install 'vitspec[jax]'")


def qualified_name(code: CodeType) -> str:
    """Return a function's name as in `Attention.forward`. Before Python 3.11 added `co_qualname`, the file is read."""
    if sys.version_info >= (3, 11):
        return code.co_qualname
    names = _qualified_names("".join(linecache.getlines(code.co_filename)))
    return names.get((code.co_firstlineno, code.co_name), code.co_name)


@cache
def _qualified_names(source: str) -> dict[tuple[int, str], str]:
    """Return the qualified name of each function in a file, by its first line and its plain name."""
    names = {}
    try:
        pending: list[tuple[ast.AST, str]] = [(ast.parse(source), "")]
    except SyntaxError:  # the file has changed since it ran
        return {}
    while pending:
        node, prefix = pending.pop()
        if isinstance(node, ast.ClassDef):
            prefix += f"{node.name}."
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            name = getattr(node, "name", "<lambda>")
            decorators = getattr(node, "decorator_list", [])
            first_line = min(part.lineno for part in [node, *decorators])
            names[first_line, name] = prefix + name
            prefix += f"{name}.<locals>."
        for child in ast.iter_child_nodes(node):
            pending.append((child, prefix))
    return names


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled and scripted models as they are written."""
    import torch

    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and asking would take seconds to import it
            try:
                stack.enter_context(_compilation_off())
            except Exception as error:  # it would be taken for a crash of the model
                raise untraceable(torch.__version__, f"switching off torch.compile raised {one_line(error)}") from None
        yield


def _compilation_off() -> AbstractContextManager[Any]:
    """Switch off torch.compile. torch 2.6 added `set_stance`, and before it the same is done by hand.

    Dynamo's `disable` setting would not do: it marks the user's code as not to be compiled, for good.
    """
    import torch

    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    from torch._dynamo import eval_frame

    install_hook = eval_frame._maybe_set_eval_frame
    return _replaced(eval_frame, "_maybe_set_eval_frame", lambda callback: install_hook(None))


@contextmanager
def full_float32() -> Iterator[None]:
    """Switch off TF32 and the like.

    torch 2.9 added a tree of `fp32_precision` flags beside the two older ones. Reading an older flag raises if the
    newer ones disagree with it, and `torch.backends.cudnn.flags` reads one. So both kinds are set, and put back.
    """
    import torch

    backends: Any = torch.backends
    parents = []
    leaves = []
    if hasattr(backends, "fp32_precision"):
        parents = [backends, backends.cudnn]
        leaves = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        leaves += [backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as stack:
        for backend in (*parents, *leaves):
            # A flag that is "none" reads as its parent, so each is read only once its parent has been cleared.
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "none"
        try:
            allowed = backends.cudnn.allow_tf32
        except RuntimeError:  # it disagrees with the flags that were just cleared
            allowed = True
        stack.callback(setattr, backends.cudnn, "allow_tf32", allowed)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        yield


def allows_tf32() -> bool:
    """Tell whether a GPU may round float32 products to TF32 just now, by the newer flags if torch has them."""
    import torch

    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        return "tf32" in (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
    return bool(backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)


def default_device() -> Any:
    """Return the default device. In torch 2.5, `get_default_device` crashes once it has been set and taken back."""
    import torch

    return torch.empty(0).device


def hypothesis_home() -> Path:
    """Return Hypothesis's folder. Older releases give the folder itself, and newer ones an object that holds it."""
    from hypothesis.configuration import storage_directory

    storage: Any = storage_directory(intent_to_write=False)
    if isinstance(storage, Path):
        return storage
    return storage.home_directory


def outside_any_property() -> AbstractContextManager[None]:
    """Hide from Hypothesis that a property test of the user's is running.

    Later releases refuse to run inside one, and have no public way out.
    """
    from hypothesis.control import _current_build_context

    return _current_build_context.with_value(None)


@contextmanager
def no_constants_from_source() -> Iterator[None]:
    """Keep later releases of Hypothesis from parsing each module outside site-packages, to draw the numbers in it."""
    providers = sys.modules.get("hypothesis.internal.conjecture.providers")
    provider = getattr(providers, "HypothesisProvider", None)
    with ExitStack() as stack:
        if hasattr(provider, "_maybe_draw_constant"):
            stack.enter_context(_replaced(provider, "_maybe_draw_constant", lambda *arguments, **options: None))
        yield


def config_base(transformers: Any) -> Any:
    """Return the base class of every config, which transformers 5 renamed."""
    if _major_version(transformers) >= 5:
        return transformers.PreTrainedConfig
    return transformers.PretrainedConfig


def image_processor_names(transformers: Any) -> dict[str, str | None]:
    """Return the name of each model type's image processor that works on tensors.

    transformers 4 has a pair of processors for each type, and transformers 5 a table by backend.
    """
    table = import_module(f"{transformers.__name__}.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    names = {}
    for model_type, processors in table.items():
        if isinstance(processors, dict):
            names[model_type] = processors.get("torchvision")
        else:
            names[model_type] = processors[-1]
    return names


def dtype_keyword(transformers: Any) -> str:
    """Return the argument of `from_pretrained` that sets the precision, which transformers 5 renamed."""
    if _major_version(transformers) >= 5:
        return "dtype"
    return "torch_dtype"


def mismatched_shapes(report: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the stored shape of each tensor that did not fit `from_pretrained`.

    Late releases of transformers 4 give only the names, and the shapes are then empty.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for entry in report["mismatched_keys"]:
        if isinstance(entry, str):
            shapes[entry] = ()
        else:
            name, stored_shape, *_ = entry
            shapes[name] = tuple(stored_shape)
    return shapes


def remote_code_loaders() -> list[tuple[Any, str]]:
    """Return each function through which transformers gets code from a repository, as its module and its name.

    transformers 4.46 has no kernels, and later releases hold the function that loads them in different places.
    """
    places = {
        "transformers.dynamic_module_utils": ("get_cached_module_file",),
        "transformers.integrations.hub_kernels": ("get_kernel", "get_kernel_hub"),
        "transformers.modeling_utils": ("get_kernel",),
    }
    loaders = []
    for path, names in places.items():
        if find_spec(path):
            module = import_module(path)
            loaders += [(module, name) for name in names if hasattr(module, name)]
    return loaders


def _major_version(library: Any) -> int:
    return int(library.__version__.partition(".")[0])


def matches_keywords(item: Any, expression: str) -> bool:
    """Tell whether `-k expression` selects a test. pytest has no public way to ask."""
    from _pytest.mark import KeywordMatcher
    from _pytest.mark.expression import Expression

    return Expression.compile(expression).evaluate(KeywordMatcher.from_item(item))


def matches_markers(item: Any, expression: str) -> bool:
    """Tell whether `-m expression` selects a test. Later releases of pytest make the matcher from its markers."""
    from _pytest import mark
    from _pytest.mark.expression import Expression

    matcher_class: Any = mark.MarkMatcher
    if hasattr(matcher_class, "from_markers"):
        matcher = matcher_class.from_markers(item.iter_markers())
    else:
        matcher = matcher_class.from_item(item)
    return Expression.compile(expression).evaluate(matcher)


def discard_junit(config: Any) -> None:
    """Keep pytest from writing its JUnit file, for which it has no public way."""
    from _pytest.junitxml import xml_key

    writer = config.stash.get(xml_key, None)
    if writer is not None:
        writer.logfile = os.devnull
