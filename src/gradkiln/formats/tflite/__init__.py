"""TensorFlow Lite files as modules."""
