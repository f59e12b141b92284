"""What every other package needs: errors, checks, labels, units and exact arithmetic."""
