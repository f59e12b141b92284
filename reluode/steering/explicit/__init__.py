"""Steering by an explicit control of the five fields.

- `dealing` takes points one at a time off a cloud, and lays them in a stack.
- `construction` deals the sources and the targets onto one stack, and has the result verified.
"""
