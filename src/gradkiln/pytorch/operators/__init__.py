"""The table from ATen's operations to our functions, one file to a family."""
