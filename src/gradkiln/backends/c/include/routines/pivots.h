/* From an order of rows to LAPACK's list of the exchanges that make it, or with `inverse` back. */
static void GK_NAME(const GK_T *given, GK_T *rows, int64_t count, int64_t n, int64_t inverse) {
  for (int64_t matrix = 0; matrix < count; matrix++, given += n, rows += n) {
    for (int64_t k = 0; k < n; k++) rows[k] = k;
    for (int64_t k = 0; k < n; k++) {
      GK_T other = given[k] < 0 ? 0 : given[k] < n ? given[k] : n - 1;
      if (inverse) {
        const GK_T held = rows[other];
        rows[other] = rows[k];
        rows[k] = held;
        continue;
      }
      while (other < k && rows[other] > other) other = rows[other]; /* An earlier exchange has moved that row down. */
      rows[k] = other;
    }
  }
}
