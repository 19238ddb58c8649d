"""What all other layers speak of: devices, limits, batches and number formats."""
