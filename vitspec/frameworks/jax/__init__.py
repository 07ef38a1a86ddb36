"""Flax and Equinox models: their jaxprs are interpreted with torch operators, and proved against JAX."""
