static void GK_NAME_subtract(GK_T *GK_RESTRICT row, const GK_T *GK_RESTRICT pivot_row, GK_T factor, int64_t length) {
  for (int64_t j = 0; j < length; j++) row[j] -= factor * pivot_row[j];
}

/* Gaussian elimination with partial pivoting. L, without its diagonal of ones, and U share one matrix. */
static void GK_NAME(const GK_T *a, GK_T *lu, int64_t *order, GK_T *sign, int64_t count, int64_t n) {
  for (int64_t i = 0; i < count * n * n; i++) lu[i] = a[i];
  for (int64_t matrix = 0; matrix < count; matrix++, lu += n * n, order += n) {
    sign[matrix] = 1;
    for (int64_t i = 0; i < n; i++) order[i] = i;
    for (int64_t k = 0; k < n; k++) {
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
      if (lu[k * n + k] == 0) continue;
      for (int64_t i = k + 1; i < n; i++) {
        lu[i * n + k] /= lu[k * n + k];
        GK_NAME_subtract(lu + i * n + k + 1, lu + k * n + k + 1, lu[i * n + k], n - k - 1);
      }
    }
  }
}
