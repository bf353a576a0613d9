"""Drafting tokens, and checking them so that the output stays that of the plain run."""
