"""Files: saved controls and tables of points."""
