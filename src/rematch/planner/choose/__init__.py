"""Choosing the micro-batch, and for each block what to recompute."""
