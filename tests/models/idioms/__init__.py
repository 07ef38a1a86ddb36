"""Correct pre-norm ViTs in unlike styles. Each file stands alone, so that it also loads by path."""
