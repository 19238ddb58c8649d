"""A model as data, and the one decoder that runs it."""
