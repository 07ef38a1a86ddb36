"""The ways in which a project builds a model class, read from its source. None of that code is run."""
