"""Ways to run a traced body: natively through generated C, or on NumPy where there is no C compiler."""
