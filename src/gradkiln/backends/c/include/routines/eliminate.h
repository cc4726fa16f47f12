/* Applies `count` pivots of an LU factorisation, from `first` on, to a block of it. The row of a zero pivot is left out. */
static void GK_NAME(GK_T *lu, int64_t n, int64_t first, int64_t count, int64_t top, int64_t height, int64_t left,
                    int64_t length) {
  for (int64_t start = first, k = first; k <= first + count; k++) {
    if (k < first + count && lu[k * n + k] != 0) continue;
    gk_subtract_product_GK_S(lu + top * n + left, height, length, lu + start * n + left, n, lu + top * n + start, n, 1, k - start);
    start = k + 1;
  }
}
