"""Layers of neurons, x′ = Σ w σ(a·x + b), and their closed-form flows.

- `neurons` has the field, and `momentum` its second-order form.
- `relu_flow` and `power_flow` have the closed forms, which hold where `commutation` says so.
- `runs` groups the stored neurons for proofs, and `divergence` has the change of volumes.
"""
