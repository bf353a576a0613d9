"""Ops, the graph, and passes over it."""
