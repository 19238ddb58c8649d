"""`headrace quantize`."""
