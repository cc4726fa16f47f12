/* y[0] = terms[0], and y[i] = factors[i] * y[i - 1] + terms[i], along each row. */
static void GK_NAME(const GK_T *factors, const GK_T *terms, GK_T *y, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows && length > 0; row++, factors += length, terms += length, y += length) {
    GK_T value = y[0] = terms[0];
    for (int64_t i = 1; i < length; i++) y[i] = value = factors[i] * value + terms[i];
  }
}
