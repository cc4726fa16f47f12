"""From a graph to a `Program`, by a row of passes that know neither C nor CUDA. `pipeline` lists them."""
