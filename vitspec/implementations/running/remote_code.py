"""Keep transformers from fetching or running the code that a config names: a repository's modules, or a kernel."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from vitspec.compat import remote_code_loaders

_BUILT_IN = (None, "eager", "sdpa", "flex_attention")  # any other implementation may be a kernel from the Hub
_CHOICES = ("attn_implementation", "experts_implementation")
_OWN_CODE = ("auto_map", "custom_pipelines", "trust_remote_code")


def without_code(config: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """Take the entries that name code out of a saved config. Return the rest, and those entries by dotted path."""
    kept, removed = {}, {}
    for key, value in config.items():
        if key in _OWN_CODE or (key.strip("_").removesuffix("_internal") in _CHOICES and not _is_built_in(value)):
            removed[prefix + key] = value
        elif isinstance(value, Mapping):
            kept[key], inner = without_code(value, f"{prefix}{key}.")
            removed |= inner
        else:
            kept[key] = value
    return kept, removed


@contextmanager
def remote_code_refused() -> Iterator[None]:
    """Make transformers raise where it would load such code, whichever entry or argument has asked for it."""
    with ExitStack() as stack:
        # Otherwise from_pretrained swaps layers for kernels from the Hub, though nothing has asked for that.
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        for module, name in remote_code_loaders():
            stack.enter_context(patch.object(module, name, _refuse))
        yield


def _refuse(source: object = "the Hub", *arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(
        f"the config asks for code from {source}, which vitspec never fetches or runs. For an attention kernel, add "
        "--vit-arg attn_implementation=sdpa"
    )


def _is_built_in(implementation: Any) -> bool:
    """Tell whether transformers has an implementation itself. A composite model may name one for each config."""
    if isinstance(implementation, Mapping):
        return all(map(_is_built_in, implementation.values()))
    return implementation in _BUILT_IN
