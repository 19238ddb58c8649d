"""How a model's states become a draft head's input."""
