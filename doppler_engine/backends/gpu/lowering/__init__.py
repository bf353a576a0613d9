"""From a graph to the dispatches of one class of token."""
