/* Gaussian elimination with partial pivoting. L, without its diagonal of ones, and U share one matrix.
   Columns are eliminated in panels, and what lies to the right of one is brought up to date when it is complete. */
static void GK_NAME(const GK_T *a, GK_T *lu, int64_t *order, GK_T *sign, int64_t count, int64_t n) {
  for (int64_t i = 0; i < count * n * n; i++) lu[i] = a[i];
  for (int64_t matrix = 0; matrix < count; matrix++, lu += n * n, order += n) {
    sign[matrix] = 1;
    for (int64_t i = 0; i < n; i++) order[i] = i;
    for (int64_t k = 0, start = 0; k < n; k++) {
      int64_t best = k;
      for (int64_t i = k + 1; i < n; i++)
        if (GK_F(fabs)(lu[i * n + k]) > GK_F(fabs)(lu[best * n + k]) || lu[i * n + k] != lu[i * n + k]) best = i;
      if (best != k) {
        int64_t position = order[k];
        order[k] = order[best];
        order[best] = position;
        sign[matrix] = -sign[matrix];
        for (int64_t j = 0; j < n; j++) {
          GK_T held = lu[k * n + j];
          lu[k * n + j] = lu[best * n + j];
          lu[best * n + j] = held;
        }
      }
      const int64_t end = (k | 7) < n ? (k | 7) + 1 : n;
      for (int64_t i = k + 1; i < n && lu[k * n + k] != 0; i++) {
        const GK_T factor = lu[i * n + k] /= lu[k * n + k];
        for (int64_t j = k + 1; j < end; j++) lu[i * n + j] -= factor * lu[k * n + j];
      }
      /* The row of a zero pivot is left out, which ends a run of rows that are applied together. */
      const int is_zero = lu[k * n + k] == 0;
      if (!is_zero && k + 1 < end) continue;
      for (int64_t i = start + 1; i < n && end < n; i++) {
        const int64_t stop = i < k + !is_zero ? i : k + !is_zero;
        gk_subtract_rows_GK_S(lu + i * n + end, n - end, lu + start * n + end, n, lu + i * n + start, 1, stop - start);
      }
      start = k + 1;
    }
  }
}
