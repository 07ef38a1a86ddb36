"""A recogniser for each kind of part.

Each has a `KIND` and `recognise(region, reading)`. That returns the part, or None if the region is plainly something
else. If it nearly fits, it raises Unrecognised with what does not, or Violation with a counterexample.
"""

from vitspec.recovery.parts import attention, input_norm, mlp, patches, readout, talking_heads, tokens

RECOGNISERS = (patches, tokens, input_norm, attention, talking_heads, mlp, readout)
