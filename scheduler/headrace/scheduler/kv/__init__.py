"""Who holds each KV block, on the device and on the host."""
