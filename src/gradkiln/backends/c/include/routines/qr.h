/* Q, with `inner` columns, and R, with no negative number on its diagonal. */
GK_INLINE void GK_NAME(const GK_T *a, GK_T *q, GK_T *r, double *work, int64_t count, int64_t height, int64_t width,
                       int64_t inner, int lanes, int wants_q) {
  const int64_t steps = height < width ? height : width;
  double *const weights = work + height * width * lanes, *const signs = weights + steps * lanes;
  double *const basis = signs + steps * lanes, spoiled[16];
  for (int64_t first = 0; first < count; first += lanes) {
    gk_to_lanes_GK_S(a + first * height * width, work, spoiled, count - first, height, width, width, 1, lanes);
    gk_householder_f64(work, weights, height, width, lanes);
    const int64_t used = count - first < lanes ? count - first : lanes;
    GK_ROLLED for (int l = 0; l < used; l++)
      for (int64_t i = 0; i < inner; i++) {
        GK_T *const row = r + ((first + l) * inner + i) * width;
        const double sign = i < steps ? copysign(1, work[(i * height + i) * lanes + l] + 0.0) : 1;
        if (i < steps) signs[i * lanes + l] = sign;
        for (int64_t j = 0; j < width; j++)
          row[j] = (GK_T)((j < i ? 0 : work[(j * height + i) * lanes + l] * sign) + spoiled[l]);
      }
    if (!wants_q) continue;
    gk_identity_lanes_f64(basis, height, inner, lanes);
    GK_ROLLED for (int64_t k = steps - 1; k >= 0; k--) {
      const int64_t corner = (k * height + k) * lanes;
      gk_reflect_f64(basis + corner, inner - k, height, work + corner, weights + k * lanes, height - k, lanes);
    }
    gk_from_lanes_GK_S(
        q + first * height * inner, basis, signs, 0, spoiled, count - first, height, inner, steps, inner, 1, lanes);
  }
}
