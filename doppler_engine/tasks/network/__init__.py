"""task=network, and what task=evolve shares with it."""
