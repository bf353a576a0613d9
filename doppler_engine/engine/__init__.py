"""The engine: requests in, scheduled steps to a backend, results out."""
