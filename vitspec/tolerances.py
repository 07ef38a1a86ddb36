"""How close two numbers must be, wherever more than one module asks. Nothing here imports torch.

All are relative to the largest element that is expected. A tolerance that serves one rule or one measurement stands
beside it.
"""

TOLERANCE = 1e-9  # for a model: rounding through a deep ViT stays near 1e-14, and a float32 constant shows at 1e-8
EXACT = 1e-10  # for a few operators, whose float64 rounding stays far below this
UNMOVED = 1e-12  # rounding moves an output by 1e-15; the faintest real swap, in a deep mean-pooled model, by 1e-7
NEARLY = 1e-6  # for constants, many of which are made in float32
