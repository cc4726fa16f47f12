"""Differential equations, with SciPy's interface and derivatives of any order."""

from gradkiln.solvers.ode.ivp import OdeResult, solve_ivp

__all__ = ["OdeResult", "solve_ivp"]
