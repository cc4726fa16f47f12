"""Reading and writing ONNX files. The public names are in `gradkiln.onnx`."""
