"""Control-affine systems, x′ = V₀(x) + Σ uⁱ V_i(x), whose fields are fixed.

- `systems` has the class `VectorFields`, and `polynomials` the fields with exact coefficients.
- `classical` has the textbook systems, and `families` the five fields and the random ones.
- `five` has the closed-form flows of the five fields, and `series_flow` encloses the flow of any
  polynomial system.
"""
