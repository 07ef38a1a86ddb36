"""vitspec from Python: for a notebook, or for a repo's own tests.

The signatures spell out their options for editors and type checkers. Each function hands all of its arguments to
`from_keywords`, which picks and checks the options that config/settings.py declares for it.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from vitspec.catalogue import CLAUSES
from vitspec.checkpoints.sets import Checkpoint
from vitspec.config.options import check_tolerance, check_weights, from_keywords
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.registry import name_of
from vitspec.implementations.access import Call
from vitspec.implementations.copies.safekeeping import Kept, safely
from vitspec.judging.matching import Pattern, judged
from vitspec.judging.run import SuiteRun
from vitspec.porting.comparison import compare
from vitspec.porting.messages import Request, Unrecovered
from vitspec.porting.pretrained import named, pretrained_vit
from vitspec.porting.to_reference import verified_reference
from vitspec.reference.assembly import AssembledViT
from vitspec.reference.model import ViT
from vitspec.reporting.description import Description
from vitspec.reporting.ports import comparison_text
from vitspec.reporting.terminal import render, summary
from vitspec.results import Result
from vitspec.workers.hosting import Worker, exclusive, hosted
from vitspec.workers.progress import showing


def describe(
    model: nn.Module | str,
    *,
    input_shape: tuple[int, ...] | None = None,
    arguments: Mapping[str, Any] | None = None,
    accept: Mapping[str, str] | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    in_process: bool = False,
    call_arguments: Mapping[str, Any] | None = None,
    call: Call | str | None = None,
) -> Description:
    """A model's parts and architecture, the shape at each stage, the role of each parameter, and any findings.

    `model` is a built module, which is examined as a copy, or anything that `--impl` takes, which gets a process of
    its own unless `in_process` is set. Print the description, or make it the last line of a notebook cell. Raises
    `VitspecError` if the model cannot be run.
    """
    settings = replace(from_keywords("describe", locals()), examples=1)
    return Description(_examined(model, settings, lambda worker: worker.call(SuiteRun.describe)))


def assert_conforms(
    model: nn.Module | str,
    *,
    waive: Mapping[str, str] | None = None,
    accept: Mapping[str, str] | None = None,
    strict: bool = False,
    options: bool = False,
    weights: str | PathLike[str] | None = None,
    weights_key: str | None = None,
    like: nn.Module | str | None = None,
    input_shape: tuple[int, ...] | None = None,
    arguments: Mapping[str, Any] | None = None,
    examples: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    in_process: bool = False,
    call_arguments: Mapping[str, Any] | None = None,
    call: Call | str | None = None,
) -> None:
    """Check every clause, and raise `AssertionError` with the findings unless the verdict is `pass`.

    `model` is a built module, which is left as it was, or anything that `--impl` takes. `waive` maps clause ids to
    reasons, and `accept` does so for the opaque parts that you vouch for. `options` also checks each flag and
    choice of the constructor, and `weights` also runs the model on that checkpoint. `like` is a model whose
    architecture it must have. pyproject.toml and the lock file are not read. Raises `VitspecError` if the model
    cannot be run.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    settings = from_keywords("assert_conforms", locals())
    with _working_on([] if like is None else [like], settings) as others:
        pattern = Pattern(others[0].model, settings) if others else None
        result = _examined(model, settings, lambda worker: judged(worker, list(CLAUSES), pattern))
    if result.verdict != "pass":
        raise AssertionError(f"{result.impl} does not conform.\n\n{render(summary([result], flags=None))}")


def assert_equivalent(
    model_a: nn.Module | str,
    model_b: nn.Module | str,
    *,
    own_weights: bool = False,
    tolerance: float | None = None,
    input_shape: tuple[int, ...] | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    in_process: bool = False,
    call_arguments: Mapping[str, Any] | None = None,
    call: Call | str | None = None,
) -> None:
    """Raise `AssertionError`, with the text of `vitspec diff`, unless the two compute the same in eval mode.

    By default this compares the *code*: both run on the same drawn weights, whatever they hold. With `own_weights`,
    each runs on the weights that it holds, which checks a finished port or a rewrite, and names the tensors that
    differ. With `tolerance`, as for half precision or int8, the error of the outputs alone decides. Built modules are
    left as they were. Raises `VitspecError` if one cannot be loaded.
    """
    __tracebackhide__ = True
    check_tolerance(tolerance)
    settings = from_keywords("assert_equivalent", locals())
    try:
        with _working_on([model_a, model_b], settings) as (a, b):
            first, second = Request(a.model, settings), Request(b.model, settings)
            comparison = compare(first, second, "own" if own_weights else "drawn", tolerance=tolerance)
    except Unrecovered as error:
        raise AssertionError(f"The models cannot be shown to be equivalent. {error}") from None
    if not comparison.equivalent:
        verdict = "cannot be shown to be" if comparison.verdict == "unverified" else "are not"
        raise AssertionError(f"The models {verdict} equivalent.\n\n{render(comparison_text(comparison))}")


def to_reference(
    model: nn.Module | str,
    *,
    weights: str | PathLike[str] | None = None,
    weights_key: str | None = None,
    dtype: torch.dtype | None = None,
    waive: Mapping[str, str] | None = None,
    input_shape: tuple[int, ...] | None = None,
    arguments: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    in_process: bool = False,
    call_arguments: Mapping[str, Any] | None = None,
    call: Call | str | None = None,
) -> AssembledViT:
    """The shape-checked reference, in eval mode, with a copy of the model's weights or of the checkpoint `weights`.

    It has the model's device and, unless `dtype` is given, its precision. It returns the model's main output, and
    `stages` gives all else. Raises `VitspecError` if the two do not agree in float64, or if the model has a deviation
    that is not in `waive`. A built module is left as it was.
    """
    settings = from_keywords("to_reference", locals())
    with _working_on([model], settings) as (kept,):
        request = Request(kept.model, settings, _checkpoint(weights, weights_key))
        reference, caveats = verified_reference(request, dtype)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return reference


def from_pretrained(
    model: nn.Module | str | PathLike[str],
    *,
    num_classes: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    pool: Literal["token", "mean"] | None = None,
    dynamic_size: bool = False,
    drop: float = 0.0,
    attn_drop: float = 0.0,
    drop_path: float = 0.0,
    weights: str | PathLike[str] | None = None,
    weights_key: str | None = None,
    input_shape: tuple[int, ...] | None = None,
    arguments: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    in_process: bool = False,
    call_arguments: Mapping[str, Any] | None = None,
    call: Call | str | None = None,
) -> ViT:
    """A trainable `ViT`, in eval mode, with the released weights of `model`, or with the checkpoint `weights`.

    `model` is a built module or anything that `--impl` takes, such as "hf:google/vit-base-patch16-224". Another
    `num_classes` gives a new head, and another `image_size` resamples the positions. Raises `VitspecError` with the
    difference and its line if `ViT` cannot compute what the model does.
    """
    settings = from_keywords("from_pretrained", locals())
    check_weights(weights, weights_key)
    rates = {"drop": drop, "attn_drop": attn_drop, "drop_path": drop_path}
    asked = {"num_classes": num_classes, "image_size": image_size, "pool": pool, "dynamic_size": dynamic_size, **rates}
    asked = {key: value for key, value in asked.items() if value is not None}
    if isinstance(model, str | PathLike):
        model = named(model)
    with _working_on([model], settings) as (kept,):
        request = Request(kept.model, settings, _checkpoint(weights, weights_key))
        vit, caveats = pretrained_vit(request, asked)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return vit


def _checkpoint(path: str | PathLike[str] | None, key: str | None) -> Checkpoint | None:
    return None if path is None else Checkpoint(Path(path), key)


def _examined(model: nn.Module | str, settings: Settings, question: Callable[[Worker[SuiteRun]], Result]) -> Result:
    with (
        _working_on([model], settings) as (kept,),
        hosted(SuiteRun(kept.model, settings, loaded=kept.loaded), model, settings) as worker,
    ):
        result = question(worker)
    if result.error is not None:
        raise VitspecError(result.error)
    if kept.caveat is not None:
        result = replace(result, notes=(*result.notes, kept.caveat))
    return result


@contextmanager
def _working_on(models: Sequence[nn.Module | str], settings: Settings) -> Iterator[list[Kept]]:
    """Give a copy of each built model to work on.

    The warning about a model that cannot be copied comes afterwards, when warnings are no longer ignored.
    """
    with exclusive(), ExitStack() as stack:
        if models:
            stack.enter_context(showing(" and ".join(map(name_of, models)), "loading"))
        copies = [stack.enter_context(safely(model, settings)) for model in models]
        yield copies
    for kept in copies:
        if not kept.caveat:
            continue
        try:
            warnings.warn(kept.caveat, stacklevel=1)
        except UserWarning:  # under `filterwarnings = error`, which must not fail a model that conforms
            warnings.showwarning(kept.caveat, UserWarning, __file__, 0)
