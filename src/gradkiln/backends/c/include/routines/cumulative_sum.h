/* Kahan's compensated sum along each row, so that the error does not grow with the length. */
static void GK_NAME(const GK_T *x, GK_T *y, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows && length > 0; row++, x += length, y += length) {
    GK_T total = y[0] = x[0], excess = 0;
    for (int64_t i = 1; i < length; i++) {
      GK_T term = x[i] - excess, next = total + term;
      excess = (next - total) - term;
      if (excess - excess != 0) excess = 0; /* An infinite total must not turn into NaN. */
      y[i] = total = next;
    }
  }
}
