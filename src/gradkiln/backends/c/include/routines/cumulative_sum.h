/* Plain sums of short blocks, which overlap in time, added up by Kahan's method: the error does not grow with length. */
static void GK_NAME(const GK_T *x, GK_T *y, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows && length > 0; row++, x += length, y += length) {
    GK_T total = y[0] = x[0], excess = 0;
    for (int64_t start = 1; start < length; start += 8) {
      GK_T part = -excess, next = total;
      for (int64_t i = start; i < start + 8 && i < length; i++) y[i] = next = total + (part += x[i]);
      excess = (next - total) - part;
      if (excess - excess != 0) excess = 0; /* An infinite total must not turn into NaN. */
      total = next;
    }
  }
}
