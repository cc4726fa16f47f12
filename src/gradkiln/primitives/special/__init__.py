"""Special functions beyond `erf` and `lgamma`. Each is a formula in float64, and so are its derivatives."""
