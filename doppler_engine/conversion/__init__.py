"""The commands that work on an artifact itself: convert, manifest and verify."""
