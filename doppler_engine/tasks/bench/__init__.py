"""task=bench"""
