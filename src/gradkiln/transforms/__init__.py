"""Derivatives, vectorisation and control flow, as users call them."""
