"""One step: from a plan to launches on the device, and to its result."""
