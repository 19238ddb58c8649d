"""A request's life, from the gate to the engine and back, whatever its transport."""
