"""task=train on a GPU."""
