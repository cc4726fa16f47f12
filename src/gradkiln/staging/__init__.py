"""`jit`: tracing a function with its state, guarding what the trace assumed, and calling it quickly."""
