"""task=evolve"""
