static void GK_NAME(const GK_T *x, GK_T *y, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows; row++, x += length, y += length) {
    GK_T product = 1;
    for (int64_t i = 0; i < length; i++) y[i] = product *= x[i];
  }
}
