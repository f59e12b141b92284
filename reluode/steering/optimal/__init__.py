"""Steering with the least energy.

- `energy` states the problem, and chooses the starts from which it is solved.
- `ddp` is the solver, by differential dynamic programming.
- `correction` corrects an optimum for the true flow, and has it verified.
"""
