"""From settings and a checkpoint to a warm runner."""
