"""The loop around the core, and its links to the other processes."""
