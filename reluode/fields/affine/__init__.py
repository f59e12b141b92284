"""Control-affine systems, x′ = V₀(x) + Σ uⁱ V_i(x), whose fields are fixed."""
