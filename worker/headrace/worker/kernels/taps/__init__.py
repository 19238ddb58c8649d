"""The copies of a model's states that a draft head reads."""
