"""Checkpoints as people save them: from a file to the tensors of a model."""
