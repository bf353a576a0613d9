"""Experts that write one text together, token by token."""
