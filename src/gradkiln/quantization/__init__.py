"""`gk.quantize`: a trained model's graph, rewritten for int8."""
