"""Probes that tell what a stretch of a trace computes. The recognisers in ../parts are made of them."""
