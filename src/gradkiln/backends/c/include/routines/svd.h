/* U, decreasing singular values and Vᵀ. A wide matrix is transposed, and a tall one is first reduced to a triangle. The
   longer vectors, `inner` in number, are then the reflections of the triangle's own. */
GK_INLINE void GK_NAME(const GK_T *a, GK_T *u, GK_T *values, GK_T *vh, double *work, int64_t count, int64_t height,
                       int64_t width, int64_t inner, int lanes, int wants_vectors) {
  const int is_wide = height < width;
  const int64_t m = is_wide ? width : height, n = is_wide ? height : width, row = n * lanes;
  double *const triangle = work + m * row, *const square = m > n ? triangle : work, *const shorter = triangle + n * row;
  double *const weights = shorter + n * row, *const found = weights + row, *const signs = found + row;
  double *const flips = signs + row, *const places = flips + row, *const leads = places + row, *const longer = leads + row;
  double *const left = is_wide ? shorter : longer, *const right = is_wide ? longer : shorter, spoiled[16];
  const int64_t left_count = is_wide ? n : inner, right_count = is_wide ? inner : n;
  for (int64_t first = 0; first < count; first += lanes) {
    const int64_t rest = count - first;
    gk_to_lanes_GK_S(a + first * m * n, work, spoiled, rest, m, n, is_wide ? 1 : n, is_wide ? m : 1, lanes);
    if (m > n) {
      gk_householder_f64(work, weights, m, n, lanes);
      GK_ROLLED for (int64_t j = 0; j < n; j++) GK_ROLLED for (int64_t i = 0; i < n; i++)
        GK_INDEPENDENT for (int l = 0; l < lanes; l++) square[(j * n + i) * lanes + l] = i > j ? 0 : work[(j * m + i) * lanes + l];
    }
    if (wants_vectors) gk_identity_lanes_f64(longer, m, inner, lanes);
    if (wants_vectors) gk_identity_lanes_f64(shorter, n, n, lanes);
    gk_jacobi_f64(square, found, longer, shorter, spoiled, n, m, lanes, 0, wants_vectors);
    GK_INDEPENDENT for (int64_t i = 0; i < row; i++) flips[i] = found[i] < 0 ? -1 : 1, found[i] = fabs(found[i]);
    GK_ROLLED for (int64_t k = wants_vectors && m > n ? n - 1 : -1; k >= 0; k--)
      gk_reflect_f64(longer + k * lanes, inner, m, work + (k * m + k) * lanes, weights + k * lanes, m - k, lanes);
    gk_arrange_f64(found, right, signs, places, leads, n, wants_vectors ? width : 0, -1, lanes);
    gk_from_lanes_GK_S(values + first * n, found, 0, places, spoiled, rest, 1, n, n, 1, 1, lanes);
    if (!wants_vectors) continue;
    GK_INDEPENDENT for (int64_t i = 0; i < row; i++) flips[i] *= signs[i];
    gk_from_lanes_GK_S(
        u + first * height * left_count, left, flips, places, spoiled, rest, height, left_count, n, left_count, 1, lanes);
    gk_from_lanes_GK_S(
        vh + first * width * right_count, right, signs, places, spoiled, rest, width, right_count, n, 1, width, lanes);
  }
}
