/* Turns two rows or columns by an angle, given its sine and the tangent of half of it. In this form, which is
   Rutishauser's, the many small turns do not lengthen them. */
GK_INLINE void GK_NAME_turn(GK_T *GK_RESTRICT x, GK_T *GK_RESTRICT y, int64_t length, int64_t stride, const GK_T *sine,
                            const GK_T *half, int lanes) {
  GK_INDEPENDENT GK_ROLLED for (int64_t i = 0; i < length; i++) {
    if (length < 16) GK_IN_ORDER; /* Vectors along so short a column would wait for the single stores before them. */
    GK_INDEPENDENT for (int l = 0; l < lanes; l++) {
      const GK_T first = x[i * stride + l], second = y[i * stride + l];
      x[i * stride + l] = first - sine[l] * (second + half[l] * first);
      y[i * stride + l] = second + sine[l] * (first - half[l] * second);
    }
  }
}

/* Whether a block of two rows has anything beside its diagonal that is more than rounding. */
GK_INLINE int GK_NAME_is_coupled(GK_T first, GK_T above, GK_T below, GK_T last) {
  return above * above + below * below > 1e-32 * fabs(first * last) + 1e-280;
}

/* Makes the `n` by `n` matrices of a group diagonal by rotations, and gives those diagonals as `values`. Rotations on
   the right are applied to `right` too, and those on the left to `left`, whose columns are `height` long. If the
   matrices are symmetric the two are the same, and `left` is not used. Both stay orthogonal whatever the rank. */
GK_INLINE void GK_NAME(GK_T *a, GK_T *values, GK_T *left, GK_T *right, GK_T *GK_RESTRICT spoiled, int64_t n,
                       int64_t height, int lanes, int is_symmetric, int wants_vectors) {
  enum { most_sweeps = 100 }; /* Ten are usual. A matrix that needed more than these would give NaN. */
  const int64_t column = n * lanes;
  GK_T scale[16];
  for (int l = 0; l < lanes; l++) scale[l] = 0;
  GK_ROLLED for (int64_t i = 0; i < n * n; i++)
    for (int l = 0; l < lanes; l++) scale[l] = fabs(a[i * lanes + l]) > scale[l] ? fabs(a[i * lanes + l]) : scale[l];
  for (int l = 0; l < lanes; l++) scale[l] = gk_safe_scale_GK_S(scale[l]);
  GK_ROLLED for (int64_t i = 0; i < n * n; i++)
    for (int l = 0; l < lanes; l++) a[i * lanes + l] *= scale[l];

  GK_ROLLED for (int sweep = 0; sweep <= most_sweeps; sweep++) {
    int has_turned = 0;
    GK_ROLLED for (int64_t p = 0; p < n; p++) GK_ROLLED for (int64_t q = p + 1; q < n; q++) {
      GK_T *const pp = a + p * column + p * lanes, *const pq = a + q * column + p * lanes;
      GK_T *const qp = a + p * column + q * lanes, *const qq = a + q * column + q * lanes;
      GK_T sine[16], half[16], left_sine[16], left_half[16], block[4][16];
      int64_t is_needed = 0;
      for (int l = 0; l < lanes; l++) is_needed |= GK_NAME_is_coupled(pp[l], pq[l], qp[l], qq[l]);
      if (!is_needed) continue;
      has_turned = 1;
      if (sweep == most_sweeps) GK_ROLLED for (int l = 0; l < lanes; l++)
        if (GK_NAME_is_coupled(pp[l], pq[l], qp[l], qq[l])) spoiled[l] = (GK_T)NAN;
      for (int l = 0; l < lanes; l++) {
        const int is_coupled = GK_NAME_is_coupled(pp[l], pq[l], qp[l], qq[l]);
        GK_T first = pp[l], beside = pq[l], last = qq[l], c = 1, s = 0;
        if (!is_symmetric) { /* One turn of the rows makes the block symmetric. */
          const GK_T trace = first + last, skew = qp[l] - beside, square = trace * trace + skew * skew;
          const GK_T inverse = 1 / copysign(sqrt(square), trace);
          const int turns = is_coupled & (skew * skew > 1e-300);
          c = turns ? trace * inverse : 1;
          s = turns ? skew * inverse : 0;
          first = c * pp[l] + s * qp[l];
          beside = c * pq[l] + s * qq[l];
          last = c * qq[l] - s * pq[l];
        }
        /* The smaller of the two angles that make it diagonal is in a triangle with these sides. */
        const GK_T gap = (last - first) / 2, radius = sqrt(gap * gap + beside * beside);
        const int turns = is_coupled & (beside * beside > 1e-300);
        const GK_T opposite = turns ? beside * copysign(1, gap) : 0, adjacent = turns ? fabs(gap) + radius : 1;
        const GK_T longest = sqrt(adjacent * adjacent + opposite * opposite), shift = opposite / adjacent * beside;
        sine[l] = opposite / longest;
        half[l] = opposite / (longest + adjacent);
        if (!is_symmetric) {
          const GK_T cosine = 1 - sine[l] * half[l];
          left_sine[l] = c * sine[l] - s * cosine;
          left_half[l] = left_sine[l] / (1 + c * cosine + s * sine[l]);
        }
        block[0][l] = first - shift;
        block[1][l] = is_coupled ? 0 : pq[l];
        block[2][l] = is_coupled ? 0 : qp[l];
        block[3][l] = last + shift;
      }
      GK_NAME_turn(a + p * column, a + q * column, n, lanes, sine, half, lanes);
      if (!is_symmetric) GK_NAME_turn(a + p * lanes, a + q * lanes, n, column, left_sine, left_half, lanes);
      if (is_symmetric) GK_ROLLED for (int64_t j = 0; j < n; j++)
        GK_INDEPENDENT for (int l = 0; l < lanes; l++) {
          a[j * column + p * lanes + l] = a[p * column + j * lanes + l];
          a[j * column + q * lanes + l] = a[q * column + j * lanes + l];
        }
      GK_INDEPENDENT for (int l = 0; l < lanes; l++)
        pp[l] = block[0][l], pq[l] = block[1][l], qp[l] = block[2][l], qq[l] = block[3][l];
      if (wants_vectors) GK_NAME_turn(right + p * column, right + q * column, n, lanes, sine, half, lanes);
      if (wants_vectors && !is_symmetric)
        GK_NAME_turn(left + p * height * lanes, left + q * height * lanes, n, lanes, left_sine, left_half, lanes);
    }
    if (!has_turned) break;
  }
  GK_ROLLED for (int64_t j = 0; j < n; j++)
    GK_INDEPENDENT for (int l = 0; l < lanes; l++) values[j * lanes + l] = a[j * column + j * lanes + l] / scale[l];
}
