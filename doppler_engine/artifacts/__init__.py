"""Checkpoints and the tensors in them."""
