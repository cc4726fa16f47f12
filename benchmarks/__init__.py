"""gradkiln timed beside PyTorch, JAX and ONNX Runtime. `python -m benchmarks --help` lists the suites.

To get one workload's compiled step, for a profiler:

    from benchmarks import with_gradkiln, workloads

    step = with_gradkiln.build(*workloads.problem("mlp"))
    step.function(*step.arguments)
"""
