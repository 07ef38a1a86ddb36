"""From --impl to a model at a given size."""
