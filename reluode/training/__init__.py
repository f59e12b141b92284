"""Training one control by descent, from a user's table to a model."""
