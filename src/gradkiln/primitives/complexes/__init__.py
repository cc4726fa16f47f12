"""Complex numbers. A cotangent is not conjugated, as in JAX, so holomorphic rules serve both modes."""
