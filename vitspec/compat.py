"""All that differs between the supported versions of Python and of the libraries. Each entry names the change."""

import ast
import linecache
import os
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

# pytest 8.4 added a flag for this; the variable works in every version.
NO_PLUGIN_AUTOLOAD = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"


@contextmanager
def warnings_ignored() -> Iterator[None]:
    """Python 3.11 added `catch_warnings(action=...)`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def check_jax() -> None:
    """JAX 0.8 added `enable_x64`."""
    if not hasattr(jax := import_module("jax"), "enable_x64"):
        raise VitspecError(f"vitspec needs JAX 0.8 or newer, not {jax.__version__}. Run: pip install 'vitspec[jax]'")


def qualified_name(code: CodeType) -> str:
    """A function's name as in `Attention.forward`. Python 3.11 added `co_qualname`; before it, the file is read."""
    if sys.version_info >= (3, 11):
        return code.co_qualname
    names = _qualified_names("".join(linecache.getlines(code.co_filename)))
    return names.get((code.co_firstlineno, code.co_name), code.co_name)


@cache
def _qualified_names(source: str) -> dict[tuple[int, str], str]:
    """Each function of a file, by its first line and its plain name."""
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
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            names[first, name] = prefix + name
            prefix += f"{name}.<locals>."
        pending += ((child, prefix) for child in ast.iter_child_nodes(node))
    return names


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled and scripted models as they are written. torch 2.6 added `set_stance`."""
    import torch

    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and asking would take seconds to import it
            stance = getattr(torch.compiler, "set_stance", None)
            try:
                stack.enter_context(stance("force_eager") if stance else _no_frame_hook())
            except Exception as error:  # it would be taken for a crash of the model
                raise untraceable(torch.__version__, f"switching off torch.compile raised {one_line(error)}") from None
        yield


@contextmanager
def _no_frame_hook() -> Iterator[None]:
    """What that stance does. Dynamo's `disable` setting would mark the user's code as not to be compiled, for good."""
    from torch._dynamo import eval_frame

    install = eval_frame._maybe_set_eval_frame
    vars(eval_frame)["_maybe_set_eval_frame"] = lambda callback: install(None)
    try:
        yield
    finally:
        vars(eval_frame)["_maybe_set_eval_frame"] = install


@contextmanager
def full_float32() -> Iterator[None]:
    """Switch off TF32 and the like.

    torch 2.9 added a tree of `fp32_precision` flags beside the two older ones. Reading an older flag raises if the
    newer ones disagree with it, and `torch.backends.cudnn.flags` reads one. So both kinds are set, and put back.
    """
    import torch

    backends: Any = torch.backends
    parents, leaves = [], []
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
    """Whether a GPU may round float32 products to TF32 just now, by the newer flags if torch has them."""
    import torch

    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        return "tf32" in (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
    return bool(backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)


def default_device() -> Any:
    """In torch 2.5, `get_default_device` crashes once the default has been set and then taken back."""
    import torch

    return torch.empty(0).device


def hypothesis_home() -> Path:
    """Older releases of Hypothesis return the folder itself, and newer ones an object that holds it."""
    from hypothesis.configuration import storage_directory

    storage: Any = storage_directory(intent_to_write=False)
    return storage if isinstance(storage, Path) else storage.home_directory


def outside_any_property() -> AbstractContextManager[None]:
    """Later releases of Hypothesis refuse to run inside a property test of the user's, and have no public way out."""
    from hypothesis.control import _current_build_context

    return _current_build_context.with_value(None)


@contextmanager
def no_constants_from_source() -> Iterator[None]:
    """Later releases of Hypothesis parse each module from outside site-packages, and draw the numbers in it."""
    provider: Any = getattr(sys.modules.get("hypothesis.internal.conjecture.providers"), "HypothesisProvider", None)
    with ExitStack() as stack:
        if original := getattr(provider, "_maybe_draw_constant", None):
            provider._maybe_draw_constant = lambda *arguments, **options: None
            stack.callback(setattr, provider, "_maybe_draw_constant", original)
        yield


def config_base(transformers: Any) -> Any:
    """The base class of every config, which transformers 5 renamed."""
    return transformers.PreTrainedConfig if _is_fifth(transformers) else transformers.PretrainedConfig


def image_processor_names(transformers: Any) -> dict[str, str | None]:
    """By model type, those that work on tensors. transformers 4 has a pair for each, and 5 a table by backend."""
    table = import_module(f"{transformers.__name__}.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    return {kind: one.get("torchvision") if isinstance(one, dict) else one[-1] for kind, one in table.items()}


def dtype_keyword(transformers: Any) -> str:
    """The argument of `from_pretrained` that sets the precision, which transformers 5 renamed."""
    return "dtype" if _is_fifth(transformers) else "torch_dtype"


def mismatched_shapes(report: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The stored shape of each tensor that did not fit `from_pretrained`. Late releases of transformers 4 give none."""
    entries = [(entry, ()) if isinstance(entry, str) else entry for entry in report["mismatched_keys"]]
    return {entry[0]: tuple(entry[1]) for entry in entries}


def remote_code_loaders() -> list[tuple[Any, str]]:
    """Each function through which transformers gets code from a repository, as its module and its name.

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


def _is_fifth(transformers: Any) -> bool:
    return int(transformers.__version__.partition(".")[0]) >= 5


def matches_keywords(item: Any, expression: str) -> bool:
    """Whether `-k expression` selects a test. pytest has no public way to ask."""
    from _pytest.mark import KeywordMatcher
    from _pytest.mark.expression import Expression

    return Expression.compile(expression).evaluate(KeywordMatcher.from_item(item))


def matches_markers(item: Any, expression: str) -> bool:
    """The same for `-m`, whose matcher later releases of pytest make from the markers and not from the test."""
    from _pytest import mark
    from _pytest.mark.expression import Expression

    kind: Any = mark.MarkMatcher
    matcher = kind.from_markers(item.iter_markers()) if hasattr(kind, "from_markers") else kind.from_item(item)
    return Expression.compile(expression).evaluate(matcher)


def discard_junit(config: Any) -> None:
    """Keep pytest from writing its JUnit file, for which it has no public way either."""
    from _pytest.junitxml import xml_key

    if writer := config.stash.get(xml_key, None):
        writer.logfile = os.devnull
