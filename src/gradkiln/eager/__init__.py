"""Large layers outside `jit`, each as one operation that runs on hand-written C."""
