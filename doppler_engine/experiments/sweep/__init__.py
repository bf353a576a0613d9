"""Sweeps: frozen jobs, launched through Hydra, that resume."""
