/* The upper factor, whose rows are contiguous. A matrix that is not positive definite gives NaN throughout. */
static void GK_NAME(const GK_T *a, GK_T *u, int64_t count, int64_t n) {
  for (int64_t matrix = 0; matrix < count; matrix++, a += n * n, u += n * n) {
    for (int64_t i = 0; i < n; i++) {
      GK_T *row = u + i * n;
      for (int64_t j = 0; j < n; j++) row[j] = j < i ? 0 : a[i * n + j];
      gk_subtract_rows_GK_S(row + i, n - i, u + i, n, u + i, n, i);
      if (!(row[i] > 0)) {
        for (int64_t j = 0; j < n * n; j++) u[j] = (GK_T)NAN;
        break;
      }
      GK_T root = row[i] = GK_F(sqrt)(row[i]);
      for (int64_t j = i + 1; j < n; j++) row[j] /= root;
    }
  }
}
