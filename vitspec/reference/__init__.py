"""The reference ViT. It imports nothing else of vitspec."""
