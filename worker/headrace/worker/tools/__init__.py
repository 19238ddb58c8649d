"""`headrace tune`, `profile` and `quantize`, which run the worker's parts without a server."""
