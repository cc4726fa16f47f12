site_name: gradkiln
site_description: Tensors and automatic differentiation that compile a training step to one native call
use_directory_urls: false # So that site/index.html works without a server.
theme:
  name: readthedocs
  navigation_depth: 3

hooks: [tools/site_links.py]

validation:
  anchors: warn

markdown_extensions:
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/api_reference.py]
            docstring_style: null
            filters: ["!^_"]
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Learning:
      - tutorial.md
      - pytorch.md
      - from-pytorch.md
      - from-jax-and-numpy.md
      - compiling.md
      - eager-and-compiled.md
      - debugging.md
  - Tensors:
      - tensors.md
      - transforms.md
      - linalg.md
      - complex.md
      - special.md
      - random.md
      - distributions.md
      - array-api.md
      - extending.md
      - graphs.md
  - Training and fitting:
      - layers.md
      - training.md
      - checkpoints.md
      - fitting.md
      - equations.md
      - sampling.md
      - pharmacokinetics.md
      - distributed.md
      - cuda.md
  - Shipping and files:
      - c-export.md
      - int8.md
      - graph-files.md
      - onnx.md
      - kann.md
      - file-formats.md
  - Inside:
      - performance.md
      - architecture.md
      - program.md
  - API reference:
      - reference/gradkiln.md
      - reference/nn.md
      - reference/optim.md
      - reference/numerics.md
      - reference/graph.md
      - reference/data.md
      - reference/formats.md
