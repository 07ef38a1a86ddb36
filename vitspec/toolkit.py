"""All that a rule in conformance/ may use of vitspec. `__all__` is the index, by subject.

Nothing here passes a verdict. A *study* is a function of `model` or of `builds` that several rules share: a rule asks
for it as `model.study(verification)`, and it runs once.
"""

from vitspec.implementations.arguments.options import RATES, WIDTHS, Sets
from vitspec.implementations.arguments.signature import literal
from vitspec.implementations.arguments.vocabulary import settled
from vitspec.locations import line_of
from vitspec.measuring import geometry, history, options, patch_dropout, precision, rates, resolution, routes, shuffling
from vitspec.measuring.batch import (
    batch,
    called_twice,
    last_alone,
    mixer_of_a_graph,
    repeated,
    select_images,
    slot_enters_at,
    with_own_draws,
)
from vitspec.measuring.batch_axis import split_batch
from vitspec.measuring.builds import TooLarge
from vitspec.measuring.by_part import compare_parts
from vitspec.measuring.case import first_not_finite, first_trace
from vitspec.measuring.defaults import default_run
from vitspec.measuring.foreign_draws import foreign_draws
from vitspec.measuring.large_batch import large_batch, loses_images_at, reordered_at
from vitspec.measuring.locking import changes
from vitspec.measuring.long_sequence import has_index_of_the_grid, long_model, long_reading
from vitspec.measuring.parameters import (
    first_uses,
    flops_formula,
    parameter_counts,
    playing_two_roles,
    read_as_numbers,
    second_use,
    spare_tensors,
    uncalled_layers,
    unset_in_use,
)
from vitspec.measuring.train_mode import training
from vitspec.measuring.trained import Overflow, trained
from vitspec.measuring.training_step import cannot_go_back_at, not_finite_at, overwrites_at, start, train_gradients
from vitspec.measuring.verification import beyond_unread_cuts, detached_at, matches_the_reference, verification
from vitspec.measuring.window_option import SIDES, window_trials
from vitspec.naming import dtype_name, some
from vitspec.numerics import distance, largest, same
from vitspec.outcome import Agreement, Crash, Held, NotApplicable, Note, NotLookedAt, Unsupported, Unverified
from vitspec.recovery import faults
from vitspec.recovery.facts import site_of
from vitspec.recovery.fitting.rotary import ANGLE
from vitspec.recovery.fitting.softmax import is_causal, overflows_at
from vitspec.recovery.measurements import (
    BranchNorm,
    BranchSum,
    FinalNorm,
    Logits,
    MeasuredBlock,
    MeasuredMlp,
    MeasuredNorm,
    Placed,
    Pooled,
    Positions,
    Projections,
    Reach,
    Readout,
    Rotations,
    Scan,
    Selection,
    Softmax,
    Tiles,
    TokensAlike,
    Windowed,
)
from vitspec.recovery.wording import role_in_words
from vitspec.reference.parts import (
    ActivationSpec,
    AttentionSpec,
    BranchSpec,
    ChainSpec,
    DenseSpec,
    MlpSpec,
    NormSpec,
    ParallelSpec,
    Pooling,
    PoolSpec,
    ResidualSpec,
)
from vitspec.reference.parts.norm import USUAL_EPS
from vitspec.results import size_in_words
from vitspec.rules import clause, deviations, finding, of_the_case
from vitspec.tolerances import NEARLY, TOLERANCE, UNMOVED
from vitspec.tracing.graph import MEAN_DROPOUT, Kind

__all__ = [
    # Declaring a rule, and saying what it saw
    "clause",  # the decorator
    "finding",  # yield one for each counterexample
    "of_the_case",  # pass on a helper's findings, as found in another build
    "Note",  # yield one for what decides no verdict
    "Agreement",  # yield the worst error against the reference
    "Held",  # return it if there is no counterexample
    "Unverified",  # raise it if the rule cannot look
    "NotApplicable",  # raise it if there is nothing to look at
    # What may stop a measurement
    "Crash",  # the model has raised
    "Unsupported",  # torch lacks an operator for this device or dtype
    "TooLarge",  # it would not keep to the limits
    "NotLookedAt",  # `likeness` is one if the other model could not be read
    # Comparing numbers
    "distance",  # the relative error of a tensor, or of the worst among named outputs
    "same",  # whether two tensors agree within a tolerance
    "largest",  # the largest size of any element, for a difference that has a scale of its own
    "TOLERANCE",  # for a whole model in float64
    "UNMOVED",  # below it, an output has not changed
    "NEARLY",  # for constants, which may be made in float32
    "ANGLE",  # for rotary angles
    # What `parts` has measured of the tokens, for `parts.of`, `parts.one` and `parts.measured`
    "Tiles",  # the patches and their grid
    "Positions",  # which patches get the same position
    "Placed",  # a step through which each token keeps its place
    "Selection",  # the patches that are kept at random
    # What it has measured of attention
    "Projections",  # the rows of weights that make q, k and v
    "Rotations",  # the rotary angles of q and k
    "Logits",  # the factor on q·k
    "Softmax",  # the way from scores to weights
    "overflows_at",  # where that way overflows, for large logits
    "Reach",  # which keys each query sees
    "is_causal",  # whether those are the earlier ones
    "Windowed",  # the windows that an attention keeps to
    # What it has measured of a core, which is the body of a branch of unknown design
    "TokensAlike",  # a shuffle of its patches only shuffles its result
    "Scan",  # each patch hears only those on one side
    # What it has measured of the blocks and the head
    "MeasuredBlock",  # what follows an attention
    "BranchNorm",  # where a branch has its norm
    "MeasuredNorm",  # the formula of a norm
    "BranchSum",  # the weights on the stream and on the branch
    "MeasuredMlp",  # the activation
    "FinalNorm",  # whether there is one
    "Pooled",  # the tokens that the head picks out
    "Readout",  # the steps from there to the main output
    "deviations",  # all that the structural rules find in some parts
    # What has stopped the reading of a part, for `parts.faults`
    "faults",  # module: the measurements that no spec can express
    # Kinds of part and of step, for `isinstance` and for corrections
    "AttentionSpec",
    "MlpSpec",
    "NormSpec",
    "USUAL_EPS",
    "ResidualSpec",
    "ChainSpec",
    "PoolSpec",
    "Pooling",
    "BranchSpec",
    "ParallelSpec",
    "DenseSpec",
    "ActivationSpec",
    # The trace of one image
    "first_trace",  # study: the trace itself
    "first_not_finite",  # study: where a NaN or an infinity comes from
    "first_uses",  # the first operator that takes each tensor
    "Kind",  # of an operator
    "MEAN_DROPOUT",  # the name of the operator that stands in for a dropout
    # The model against the reference
    "verification",  # study: stages, outputs and gradients, from end to end
    "compare_parts",  # study: each part on the model's own input to it
    "matches_the_reference",
    "beyond_unread_cuts",  # the tensors that are due a gradient
    "detached_at",  # the line that cuts the gradient
    "precision",  # module: float32, 16 bits, autocast and an accelerator's kernels
    "routes",  # module: the route under each condition of dtype, mode and batch, and its proof
    # Batches
    "batch",  # study: the outputs of a small batch, whether its images mix, and its FLOPs
    "last_alone",  # study: the last of those images by itself
    "mixer_of_a_graph",  # study: where an exported graph that takes no single image mixes them
    "with_own_draws",  # a batch in which each image is masked by its own draw
    "slot_enters_at",  # the line at which an image's slot starts to matter
    "large_batch",  # study: hundreds of images
    "loses_images_at",
    "reordered_at",
    "split_batch",  # take one output apart by image
    "select_images",  # pick some images' rows from all the outputs
    # Order, positions and other sizes
    "shuffling",  # module: patches are moved or replaced
    "geometry",  # module: the grid that a table or an index was laid out for
    "resolution",  # module: images of another size
    "long_model",  # study of `builds`: the model on hundreds of patches
    "long_reading",  # study of `builds`: what it does differently there
    "has_index_of_the_grid",
    "default_run",  # study of `builds`: the model at its default sizes
    # Parameters and work
    "parameter_counts",  # in use, and by the formula
    "flops_formula",
    "playing_two_roles",  # the tensors that do
    "second_use",  # the line of the second role
    "unset_in_use",  # the tensors that are never filled
    "read_as_numbers",  # those that the model uses through `.item()`
    "spare_tensors",  # those that no result depends on
    "uncalled_layers",  # the spare layers that fit an empty place
    # Randomness and state
    "called_twice",  # study: two calls in eval mode
    "repeated",  # any number of them
    "training",  # study: train mode against eval mode, and its masks
    "foreign_draws",  # study: masks from NumPy or Python
    "rates",  # module: the masks that each rate brings about
    "patch_dropout",  # module
    "history",  # module: what earlier calls and `load_state_dict` leave behind
    # Training steps
    "train_gradients",  # study: the gradients in train mode
    "start",  # study: the first steps from the constructor's weights
    "not_finite_at",
    "overwrites_at",  # the line that writes to a tensor which the backward pass needs
    "cannot_go_back_at",  # the line that has no derivative
    # The constructor's options
    "options",  # module: what the blocks show when one is changed
    "Sets",  # what an option sets
    "RATES",  # those of `Sets` that are rates
    "WIDTHS",  # those that give the MLP's width
    "settled",  # whether an argument's name leaves no doubt of its meaning
    "window_trials",  # whether each argument for a window's size changes anything
    "SIDES",  # the sizes that it is given
    # Locks and checkpoints
    "changes",  # how the model differs from its lock
    "trained",  # what it does on the checkpoint
    "Overflow",
    # Words and lines for a finding
    "site_of",  # the line of a role such as "blocks.0.attn"
    "line_of",  # a second location, to end a message with
    "role_in_words",
    "size_in_words",  # 224x224
    "dtype_name",
    "literal",  # a value as it would be typed
    "some",  # the first few of a list
]
