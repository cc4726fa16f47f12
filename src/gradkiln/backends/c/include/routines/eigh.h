/* Increasing eigenvalues of symmetric matrices, and their vectors as columns. */
GK_INLINE void GK_NAME(const GK_T *a, GK_T *values, GK_T *vectors, double *work, int64_t count, int64_t n, int lanes,
                       int wants_vectors) {
  double *const basis = work + n * n * lanes, *const found = basis + n * n * lanes, *const signs = found + n * lanes;
  double *const places = signs + n * lanes, *const leads = places + n * lanes, spoiled[16];
  for (int64_t first = 0; first < count; first += lanes) {
    const int64_t rest = count - first;
    gk_to_lanes_GK_S(a + first * n * n, work, spoiled, rest, n, n, 1, n, lanes);
    if (wants_vectors) gk_identity_lanes_f64(basis, n, n, lanes);
    gk_jacobi_f64(work, found, basis, basis, spoiled, n, n, lanes, 1, wants_vectors);
    gk_arrange_f64(found, basis, signs, places, leads, n, wants_vectors ? n : 0, 1, lanes);
    gk_from_lanes_GK_S(values + first * n, found, 0, places, spoiled, rest, 1, n, n, 1, 1, lanes);
    if (wants_vectors) gk_from_lanes_GK_S(vectors + first * n * n, basis, signs, places, spoiled, rest, n, n, n, n, 1, lanes);
  }
}
