"""Checks of what the stored numbers of a control really do."""
