"""`headrace quantize`: calibration, AWQ, and writing the checkpoint."""
