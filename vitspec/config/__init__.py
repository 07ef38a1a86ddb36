"""From pyproject.toml, the command line and the lock to one job for each model. Nothing here imports torch."""
