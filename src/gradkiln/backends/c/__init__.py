"""Rendering a `Program` as C, building it, and running it."""
