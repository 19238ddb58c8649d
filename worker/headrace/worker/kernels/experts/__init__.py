"""Mixtures of experts: routing, the grouped products, and the sum of their results."""
