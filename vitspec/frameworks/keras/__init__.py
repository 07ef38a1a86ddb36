"""Keras 3 models, which on the torch backend run torch operators themselves."""
