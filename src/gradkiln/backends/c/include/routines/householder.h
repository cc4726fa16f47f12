/* Reduces a group to upper triangles by reflections, whose vectors it leaves below the diagonal. They are the ones that
   LAPACK chooses, so that both complete a basis in the same way. */
GK_INLINE void GK_NAME(GK_T *group, GK_T *weights, int64_t height, int64_t width, int lanes) {
  const int64_t steps = height < width ? height : width;
  GK_ROLLED for (int64_t k = 0; k < steps; k++, weights += lanes) {
    GK_T *const x = group + (k * height + k) * lanes, below[16], scale[16], inverse[16];
    const int64_t length = height - k;
    int is_extreme = 0;
    gk_dot_lanes_GK_S(below, x + lanes, x + lanes, length - 1, lanes);
    for (int l = 0; l < lanes; l++) {
      const GK_T square = x[l] * x[l] + below[l];
      is_extreme |= (square < 1e-200) | (square > 1e200);
      scale[l] = 1;
    }
    if (is_extreme) GK_ROLLED for (int l = 0; l < lanes; l++) {
      scale[l] = gk_safe_scale_GK_S(sqrt(x[l] * x[l] + below[l]));
      GK_ROLLED for (int64_t i = 0; i < length; i++) x[i * lanes + l] *= scale[l];
      scale[l] = 1 / scale[l];
    }
    if (is_extreme) gk_dot_lanes_GK_S(below, x + lanes, x + lanes, length - 1, lanes);
    GK_INDEPENDENT for (int l = 0; l < lanes; l++) {
      const GK_T head = x[l], norm = copysign(sqrt(head * head + below[l]), head);
      const GK_T weight = (head + norm) / norm, reciprocal = 1 / (head + norm);
      weights[l] = below[l] == 0 ? 0 : weight;
      inverse[l] = below[l] == 0 ? 0 : reciprocal;
      x[l] = (below[l] == 0 ? head : -norm) * scale[l];
    }
    GK_ROLLED for (int64_t i = 1; i < length; i++) {
      GK_IN_ORDER;
      for (int l = 0; l < lanes; l++) x[i * lanes + l] *= inverse[l];
    }
    gk_reflect_GK_S(x + height * lanes, width - k - 1, height, x, weights, length, lanes);
  }
}
