"""Sound ViTs in Flax, Equinox and Keras. Tests read them as text, edit them, and run the copy."""
