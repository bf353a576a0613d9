"""Architectures, written once as graphs."""
