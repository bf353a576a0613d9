"""task=score"""
