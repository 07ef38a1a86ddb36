"""Work on a copy of a model that the caller has built."""
