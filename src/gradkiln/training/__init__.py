"""Whole training runs: `fit`, data, the demo, and training over several processes."""
