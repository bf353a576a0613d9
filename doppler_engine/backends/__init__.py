"""Each backend compiles a graph into a plan and runs steps on it."""
