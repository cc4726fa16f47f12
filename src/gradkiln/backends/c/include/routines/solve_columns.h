/* Substitution for some `columns` of `width` right-hand sides. A zero or NaN on the diagonal makes them all NaN.
   When the rows that are known end in a run whose length is a power of two, that run is taken from as many of the
   next rows. This is the work of halving again and again, so nearly all of it is in large products. */
static void GK_NAME(const GK_T *a, const GK_T *b, GK_T *x, int64_t columns, int64_t count, int64_t n, int64_t width,
                    int64_t lower, int64_t unit) {
  for (int64_t matrix = 0; matrix < count; matrix++) {
    const GK_T *const triangle = a + matrix * n * n, *const sides = b + matrix * n * width;
    GK_T *const rows = x + matrix * n * width;
    int singular = 0;
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < columns; j++) rows[i * width + j] = sides[i * width + j];
    for (int64_t step = 0; step < n; step++) {
      const int64_t i = lower ? step : n - 1 - step, run = step % 4 ? step % 4 : step & -step;
      const int64_t height = step % 4 ? 1 : run < n - step ? run : n - step;
      const int64_t top = lower ? i : i + 1 - height, known = lower ? i - run : i + 1;
      if (step)
        gk_subtract_product_GK_S(
            rows + top * width, height, columns, rows + known * width, width, triangle + top * n + known, n, 1, run);
      if (unit) continue;
      const GK_T pivot = triangle[i * n + i];
      singular |= !(GK_F(fabs)(pivot) > 0);
      for (int64_t j = 0; j < columns; j++) rows[i * width + j] /= pivot;
    }
    for (int64_t i = 0; i < n && singular; i++)
      for (int64_t j = 0; j < columns; j++) rows[i * width + j] = (GK_T)NAN;
  }
}
