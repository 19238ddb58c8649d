"""Tensor parallelism: each rank runs the one decoder, as a model with fewer heads."""
