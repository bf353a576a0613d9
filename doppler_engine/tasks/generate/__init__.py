"""task=generate"""
