"""Markov chain Monte Carlo, with results that ArviZ takes."""

from gradkiln.sampling.nuts import Chains, nuts

__all__ = ["Chains", "nuts"]
