"""Matrix products: GEMV for few tokens, and GEMM for many."""
