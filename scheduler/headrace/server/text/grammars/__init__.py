"""Makes grammars for llguidance of constraints, and checks them before the worker sees them."""
