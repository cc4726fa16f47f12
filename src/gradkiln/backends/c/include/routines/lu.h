/* Gaussian elimination with partial pivoting. L, without its diagonal of ones, and U share one matrix.
   Beyond 24 columns, they are eliminated in panels of eight. When those that are done end in a run whose length is a
   power of two, that run brings as many of the next columns up to date, so nearly all the work is in large products. */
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
      const int64_t end = n > 24 && (k | 7) < n ? (k | 7) + 1 : n;
      for (int64_t i = k + 1; i < n && lu[k * n + k] != 0; i++) {
        const GK_T factor = lu[i * n + k] /= lu[k * n + k];
        for (int64_t j = k + 1; j < end; j++) lu[i * n + j] -= factor * lu[k * n + j];
      }
      if (k + 1 < end || end == n) continue;
      const int64_t run = end & -end, start = end - run, length = run < n - end ? run : n - end;
      /* Substitution down the run's own rows: singly, and at every fourth by runs. The last step does all rows below. */
      for (int64_t step = 1; step <= run; step++) {
        const int64_t part = step % 4 ? step % 4 : step & -step, top = start + step;
        gk_eliminate_GK_S(lu, n, top - part, part, top, step % 4 ? 1 : step < run ? part : n - end, end, length);
      }
    }
  }
}
