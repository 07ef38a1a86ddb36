"""The cases of `python -m tests.frozen`. Here `tests` is the folder of the frozen commit."""

import inspect
import json
import re
import warnings
from functools import partial
from pathlib import Path

import vitspec
from tests.clauses import test_further_variants, test_libraries, test_parts, test_shipped, test_talking_heads
from tests.clauses.test_spellings import SPELLINGS
from tests.implementations import strangers
from tests.models import catalogue, outside, respelled
from tests.models.families import edits
from tests.models.shipped_edits import SHIPPED_FAULTS, SHIPPED_SOUND
from tests.models.variants import Variant
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.loading import load
from vitspec.judging.run import SuiteRun
from vitspec.porting.comparison import compare
from vitspec.porting.messages import Request
from vitspec.reporting.diff_json import comparison_json
from vitspec.reporting.json_report import json_report


def warm_up():
    """Loads what vitspec and torch import late, once for all the forks."""
    warnings.simplefilter("ignore")
    SuiteRun(Variant, Settings(examples=1)).run()


def calls(target, arguments=None):
    implementation = load(target, Settings(arguments or {}))
    return {"calls": [implementation.build(case).call for case in implementation.cases()]}


def report(target, arguments=None, examples=1, accept=None):
    suite_run = SuiteRun(target, Settings(arguments or {}, examples, accept=accept or {}))
    (result,) = json.loads(json_report([suite_run.run()]))["results"]
    try:
        lock = suite_run.fingerprint()
    except VitspecError as error:
        lock = str(error)
    return {"report": result, "lock": lock}


def of_file(name, source, question, *arguments):
    path = Path(re.sub(r"\W+", "_", name) + ".py")
    path.write_text(source)
    return question(str(path), *arguments)


def edited(changes, model="editable"):
    source = Path(f"tests/models/{model}.py").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        source = source.replace(old, new)
    return source


def port(target, arguments=None, against_plain=False):
    """The names in the state dict of its reference, and how it differs from itself or from the plain ViT."""
    settings = Settings(arguments or {}, in_process=True)
    other = Request(Variant, Settings(in_process=True)) if against_plain else Request(target, settings)
    seen = {"diff": json.loads(comparison_json(compare(Request(target, settings), other, "drawn")))}
    try:
        reference = vitspec.to_reference(target, arguments=arguments, in_process=True)
    except VitspecError as error:
        return seen | {"reference": str(error)}
    seen["state"] = [f"{name} {list(tensor.shape)}" for name, tensor in reference.state_dict().items()]
    seen["parameters"] = [name for name, _ in reference.named_parameters()]
    return seen


def built(make):
    return report(make().eval())


def all_cases():
    cases = {}

    def add_file(name, source, question=report, *arguments):
        cases[name] = partial(of_file, name, source, question, *arguments)

    for name, arguments in catalogue.VARIANTS.items():
        cases[f"variant/{name}"] = partial(report, Variant, arguments)
        cases[f"port/variant/{name}"] = partial(port, Variant, arguments, against_plain=True)
    for name, (arguments, _) in catalogue.FAULTS.items():
        cases[f"fault/{name}"] = partial(report, Variant, arguments, 2)
    for name in catalogue.IDIOMS:
        cases[f"idiom/{name}"] = partial(report, f"tests.models.idioms.{name}")
        cases[f"calls/idiom/{name}"] = partial(calls, f"tests.models.idioms.{name}")
    for name in catalogue.OUTSIDE:
        cases[f"outside/{name}"] = partial(report, getattr(outside, name))
    for name, (_, _, changes) in SHIPPED_FAULTS.items():
        add_file(f"shipped/fault/{name}", edited(changes, "shipped"), report, test_shipped.arguments_for(name))
    for name, changes in SHIPPED_SOUND.items():
        add_file(f"shipped/sound/{name}", edited(changes, "shipped"))
    for name, edit in edits.MODELS.items():
        add_file(f"port/family/{name}", edits.source(edit), port)
        add_file(f"calls/family/{name}", edits.source(edit), calls)
    for name, edit in (edits.MODELS | edits.LEGITIMATE).items():
        add_file(f"family/sound/{name}", edits.source(edit))
    for name, edit in edits.FAULTY.items():
        add_file(f"family/fault/{name}", edits.source(edit))
    for name, changes in SPELLINGS.items():
        add_file(f"spelling/{name}", edited(changes))
    for name, changes in test_talking_heads.SPELLINGS.items():
        add_file(f"attention/talking/{name}", edited(changes))
        add_file(f"port/talking/{name}", edited(changes), port)
    for name in test_further_variants.MODELS:
        cases[f"attention/{name}"] = partial(report, f"vit_pytorch.{name}")
    for name, (_, *changes) in test_parts.UNKNOWN.items():
        add_file(f"opaque/{name}", edited(changes), report, {"depth": 2})
        add_file(f"accepted/{name}", edited(changes), report, {"depth": 2}, 1, {"*": "ours"})
    for name, attend in (respelled.SOFTMAXES | respelled.MISCOMPUTED | respelled.OTHER_ATTENTIONS).items():
        cases[f"attention/softmax/{name}"] = partial(built, partial(respelled.attending, attend))
    for name in (*test_libraries.PASSING, *test_libraries.FAMILIES, *test_libraries.UNVERIFIED):
        cases[f"library/{name}"] = partial(report, name)
        cases[f"calls/library/{name}"] = partial(calls, name)
    for name, stranger in inspect.getmembers(strangers, callable):
        if getattr(stranger, "__module__", "") == strangers.__name__ and not name.startswith("_"):
            cases[f"calls/stranger/{name}"] = partial(calls, stranger)
    return cases
