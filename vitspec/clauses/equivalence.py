"""The clauses that compare numbers."""

from dataclasses import replace

from vitspec.clauses.judging import judges
from vitspec.measuring import precision as rounding
from vitspec.measuring.batch import batch, last_alone
from vitspec.measuring.case import ModelCase
from vitspec.measuring.dropout import training
from vitspec.measuring.verification import verification
from vitspec.outcome import Outcome, broken, held
from vitspec.recovery.views import relative_error
from vitspec.results import TOLERANCE, Finding, Location
from vitspec.tracing.differences import departures


@judges("equivalence.forward")
def forward(model: ModelCase) -> Outcome:
    model.require_reference()
    stages = model.study(verification).stages
    worst = max(stage.error or 0 for stage in stages)
    if first := next((stage for stage in stages if (stage.error or 0) > TOLERANCE), None):
        seen = f"The model first leaves the reference at `{first.name}`, by {first.error:.2g}; at worst by {worst:.2g}."
        return broken(Finding("equivalence.forward", seen, f"Expected agreement to {TOLERANCE:g}.", first.location))
    return held(f"{len(stages)} stages and outputs match the reference to {worst:.1e}.")


@judges("equivalence.gradients")
def gradients(model: ModelCase) -> Outcome:
    model.require_reference()
    study = model.study(verification)
    if study.crash:
        return broken(study.crash.finding("equivalence.gradients", "Is a tensor changed in place after it is used?"))
    wrong = [name for name, error in study.gradients.items() if error > TOLERANCE]
    worst = max(study.gradients.values())
    if wrong:
        named = wrong[-1] if wrong[-1] == "the input" else f"`{wrong[-1]}`"
        seen = (
            f"{len(wrong)} of {len(study.gradients)} gradients, such as that of {named}, are off by up to {worst:.2g}."
        )
        hint = "If the forward pass agrees, look for a detach, .data or no_grad, or a hand-written backward."
        return broken(Finding("equivalence.gradients", seen, hint, detached_at(model)))
    return held(f"The gradients of the input and {len(study.gradients) - 1} tensors match to {worst:.1e}.")


@judges("equivalence.paths")
def paths(model: ModelCase) -> Outcome:
    model.require_vit()
    explicit, everyone = model.study(batch).outputs, model.images(model.batch)
    images = everyone if model.is_small else everyone[-1:]
    for grad, path in ((True, "With the model's own kernels"), (False, "Under no_grad")):
        shared = grad and not model.is_small
        returned = model.study(last_alone) if shared else model.run(images, path.lower(), grad=grad)
        outputs = model.by_image(returned, len(images))
        error = max(relative_error(outputs[name], explicit[name][-len(images) :]) for name in explicit)
        if error > TOLERANCE:
            parted = departures(
                model.record(images, path.lower(), grad=grad).outputs.values(), model.record(images, "")
            )
            return _differs(f"{path}, the output differs by {error:.2g}", parted[0].location if parted else None)
    train = model.study(training)
    if train.error > TOLERANCE:
        seen = f"In train mode, with each random mask at its mean, the output differs from eval's by {train.error:.2g}"
        return _differs(seen, train.departs_at, "training.dropout" if train.by_a_mask else None)
    if train.gradient_error > TOLERANCE:
        seen = f"In train mode the outputs agree with eval's, but the gradients differ by {train.gradient_error:.2g}"
        return _differs(seen, train.departs_at)
    if model.settings.device != "cpu" and (finding := rounding.on_each_kernel(model)):
        return broken(finding)
    return held("Fused and explicit attention, grad and no-grad, eval and train agree.")


@judges("equivalence.precision")
def precision(model: ModelCase) -> Outcome:
    return rounding.judge(model)


def detached_at(model: ModelCase) -> Location | None:
    """The line at which the gradient is cut. A row's maximum, taken off before a softmax, needs none."""
    cut = [node for node in model.scope.nodes if node.detached and node.output.tensor.is_floating_point()]
    harmless = {"amax", "max"}
    cut = [
        node for node in cut if harmless.isdisjoint({node.name, *(v.node.name for v in node.inputs if v.node)})
    ] or cut
    loose = (value.location for name, value in model.trace.outputs.items() if name in model.trace.detached)
    return cut[0].location if cut else next(loose, None)


def _differs(seen: str, location: Location | None, because: str | None = None) -> Outcome:
    outcome = broken(Finding("equivalence.paths", f"{seen}.", "Every path must compute the same function.", location))
    return replace(outcome, because=because)
