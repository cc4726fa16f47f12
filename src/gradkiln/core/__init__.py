"""Nodes, the primitive record, types and shapes, and the drivers that walk graphs."""
