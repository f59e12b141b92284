"""Comparing many trainings, over a grid of settings and data sets.

`sweep` reads the grid, and hands it to `training.groups`. `results` has the `Sweep`, which
tabulates the members and finds the best.
"""
