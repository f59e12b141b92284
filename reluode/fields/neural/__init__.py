"""Layers of neurons, x′ = Σ w σ(a·x + b), and their closed-form flows."""
