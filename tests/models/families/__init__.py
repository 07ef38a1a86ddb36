"""One small, correct model, called `Net`, for each family of ViTs. `edits` respells them and breaks them.

tests/gate/stored holds a released lock of each, so what they compute must not change.
"""
