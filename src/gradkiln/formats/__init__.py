"""Files: checkpoints, graphs, exported C, ONNX and KANN."""
