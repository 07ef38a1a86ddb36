"""Run a stranger's model: guarded, on swapped-in weights, and left as it was found."""
