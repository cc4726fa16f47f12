"""Quantised models: operators between DequantizeLinear and QuantizeLinear run on the bytes themselves."""
