"""The server's life: its checkpoint, its children, and starting and stopping."""
