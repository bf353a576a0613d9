"""Runs and the evidence that they leave."""
