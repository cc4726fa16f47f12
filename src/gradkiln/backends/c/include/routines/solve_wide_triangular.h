/* Substitution for many rows and right-hand sides. A zero or NaN on the diagonal makes the whole solution NaN.
   When the rows that are known end in a run whose length is a power of two, that run is taken from as many of the
   next rows. This is the work of halving again and again, so nearly all of it is in large products. */
static void GK_NAME(const GK_T *a, const GK_T *b, GK_T *x, int64_t count, int64_t n, int64_t width, int64_t lower,
                    int64_t unit) {
  for (int64_t i = 0; i < count * n * width; i++) x[i] = b[i];
  for (int64_t matrix = 0; matrix < count; matrix++, a += n * n, x += n * width) {
    int singular = 0;
    for (int64_t step = 0; step < n; step++) {
      const int64_t i = lower ? step : n - 1 - step, run = step % 4 ? step % 4 : step & -step;
      const int64_t height = step % 4 ? 1 : run < n - step ? run : n - step;
      const int64_t top = lower ? i : i + 1 - height, known = lower ? i - run : i + 1;
      if (step) gk_subtract_product_GK_S(x + top * width, height, width, x + known * width, width, a + top * n + known, n, 1, run);
      if (unit) continue;
      GK_T pivot = a[i * n + i];
      singular |= !(GK_F(fabs)(pivot) > 0);
      for (int64_t j = 0; j < width; j++) x[i * width + j] /= pivot;
    }
    if (singular)
      for (int64_t i = 0; i < n * width; i++) x[i] = (GK_T)NAN;
  }
}
