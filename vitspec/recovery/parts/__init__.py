"""A recogniser for each kind of part.

Each has a `KIND` and `recognise(region, reading)`. That returns the part, or None if the region is plainly something
else. If it nearly fits, it raises Unrecognised with what does not, or Faulty with the fault that it measured.
Where none of them reads a branch, the walk has `core` read it.
"""

from vitspec.recovery.parts import (
    attention,
    class_blocks,
    input_norm,
    mlp,
    neck,
    parallel,
    patches,
    pooled_heads,
    pooled_keys,
    pooled_queries,
    readout,
    stem,
    tokens,
)

RECOGNISERS = (
    patches,
    stem,
    tokens,
    input_norm,
    pooled_queries,
    pooled_heads,
    neck,
    class_blocks,
    pooled_keys,
    attention,
    mlp,
    parallel,
    readout,
)
