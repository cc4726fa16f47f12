"""Layers on 8-bit integers, and the arithmetic that moves values from one scale to another."""
