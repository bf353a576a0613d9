"""A regular package, or one of this name that some wheels install would hide it."""
