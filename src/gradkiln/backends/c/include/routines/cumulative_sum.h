/* The plain sum, less its rounding errors, which are found exactly (Knuth's two-sum) and added up beside it. Only one
   addition waits for the last element's. The two are merged now and then, so the error does not grow with length. */
static void GK_NAME(const GK_T *x, GK_T *y, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows && length > 0; row++, x += length, y += length) {
    GK_T total = y[0] = x[0], excess = 0;
    for (int64_t i = 1; i < length; i++) {
      const GK_T next = total + x[i], taken = next - total;
      excess += ((next - taken) - total) + (taken - x[i]);
      if (excess - excess != 0) excess = 0; /* An infinite total must not turn into NaN. */
      total = next;
      y[i] = next - excess;
      if (i % 64 == 0) excess += (total = y[i]) - next;
    }
  }
}
