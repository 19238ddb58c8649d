"""The compiler, and the instructions that kernels share."""
