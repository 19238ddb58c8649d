"""Gated DeltaNet: a token at a time for short runs, and in chunks for prompts."""
