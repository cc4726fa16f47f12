/* The upper factor, whose rows are contiguous. A matrix that is not positive definite gives NaN throughout.
   Finished rows are taken from later ones in runs, as in a triangular solve. */
static void GK_NAME(const GK_T *a, GK_T *u, int64_t count, int64_t n) {
  for (int64_t matrix = 0; matrix < count; matrix++, a += n * n, u += n * n) {
    for (int64_t j = 0; j < n * n; j++) u[j] = a[j];
    for (int64_t i = 0; i < n; i++) {
      const int64_t owed = n > 32 ? i % 4 : i, run = i & -i;
      GK_T *row = u + i * n;
      if (n > 32 && !owed && i) {
        const GK_T *known = row - run * n + i;
        gk_subtract_product_GK_S(row + i, run < n - i ? run : n - i, n - i, known, n, known, 1, n, run);
      }
      gk_subtract_rows_GK_S(row + i, n - i, row - owed * n + i, n, row - owed * n + i, n, owed);
      for (int64_t j = 0; j < i; j++) row[j] = 0;
      if (!(row[i] > 0)) {
        for (int64_t j = 0; j < n * n; j++) u[j] = (GK_T)NAN;
        break;
      }
      GK_T root = row[i] = GK_F(sqrt)(row[i]);
      for (int64_t j = i + 1; j < n; j++) row[j] /= root;
    }
  }
}
