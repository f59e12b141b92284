"""Steering with the least energy."""
