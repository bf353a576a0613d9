"""Composing, validating and saving configs."""
