"""task=train"""
