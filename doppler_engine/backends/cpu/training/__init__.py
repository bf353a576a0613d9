"""task=train on the CPU."""
