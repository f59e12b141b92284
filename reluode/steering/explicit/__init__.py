"""Steering by an explicit control of the five fields."""
