"""Plain PyTorch: the CPU's backend, and the twin that each GPU kernel is tested against."""
