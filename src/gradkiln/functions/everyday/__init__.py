"""NumPy's everyday functions beyond the array API standard. All are composed from the others."""
