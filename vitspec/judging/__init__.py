"""Run the rules of conformance/ on a model, and make one result of them."""
