"""A traced function as an ONNX graph, with a rule for each primitive. Importing this package enters the rules."""

from gradkiln.formats.onnx.writing import control, elementwise, integers, movement, products, reals

__all__ = ["control", "elementwise", "integers", "movement", "products", "reals"]
