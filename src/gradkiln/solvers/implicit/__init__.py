"""Solvers of equations whose derivatives come from the equation, not from the iteration."""
