"""Finding the controls that steer N points with fixed vector fields."""
