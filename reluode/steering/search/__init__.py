"""Steering by continuation, for any fields without a drift."""
