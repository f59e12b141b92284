"""The default classifier: a fitted flow that generalises, made exact on its own rows.

`choice` decides what is worth fitting, with the tests of `evidence`. `linear` and `chain` fit
`Scores`, and `realisation` turns those into neurons, which a `Builder` collects.
"""
