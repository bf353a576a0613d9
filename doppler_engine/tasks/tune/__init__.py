"""task=tune"""
