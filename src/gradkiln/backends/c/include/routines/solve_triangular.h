/* Substitution, for `width` right-hand sides at once. A zero or NaN on the diagonal makes the whole solution NaN. */
static void GK_NAME(const GK_T *a, const GK_T *b, GK_T *x, int64_t count, int64_t n, int64_t width, int64_t lower,
                    int64_t unit) {
  enum { lanes = 16 };
  for (int64_t i = 0; i < count * n * width; i++) x[i] = b[i];
  for (int64_t matrix = 0; matrix < count; matrix++, a += n * n, x += n * width) {
    int singular = 0;
    for (int64_t step = 0; step < n; step++) {
      int64_t i = lower ? step : n - 1 - step, first = lower ? 0 : i + 1;
      GK_T *row = x + i * width;
      if (width == 1) {
        GK_T rest = row[0];
        int64_t k = first;
        if (step >= 4 * lanes) { /* One sum would wait for each of its terms. */
          GK_T sums[lanes] = {0};
          for (; k + lanes <= first + step; k += lanes)
            for (int l = 0; l < lanes; l++) sums[l] += a[i * n + k + l] * x[k + l];
          for (int l = 0; l < lanes; l++) rest -= sums[l];
        }
        for (; k < first + step; k++) rest -= a[i * n + k] * x[k];
        row[0] = rest;
      } else {
        gk_subtract_rows_GK_S(row, width, x + first * width, width, a + i * n + first, 1, step);
      }
      if (unit) continue;
      GK_T pivot = a[i * n + i];
      singular |= !(GK_F(fabs)(pivot) > 0);
      for (int64_t j = 0; j < width; j++) row[j] /= pivot;
    }
    if (singular)
      for (int64_t i = 0; i < n * width; i++) x[i] = (GK_T)NAN;
  }
}
