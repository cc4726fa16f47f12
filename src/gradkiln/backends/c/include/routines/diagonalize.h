/* Exchanges two rows or columns and negates one of them, which keeps the determinant. */
static void GK_NAME_exchange(GK_T *first, GK_T *second, int64_t length, int64_t stride) {
  if (first == second) return;
  for (int64_t j = 0; j < length * stride; j += stride) {
    GK_T held = first[j];
    first[j] = second[j];
    second[j] = -held;
  }
}

static void GK_NAME_subtract(GK_T *GK_RESTRICT row, const GK_T *GK_RESTRICT pivot_row, GK_T factor, int64_t length) {
  for (int64_t j = 0; j < length; j++) row[j] -= factor * pivot_row[j];
}

/* Elimination with complete pivoting: left * a * transposed right is the diagonal of `work`. */
static void GK_NAME(const GK_T *a, GK_T *work, GK_T *left, GK_T *right, int64_t count, int64_t n) {
  for (int64_t i = 0; i < count * n * n; i++) work[i] = a[i];
  for (int64_t matrix = 0; matrix < count; matrix++, work += n * n, left += n * n, right += n * n) {
    for (int64_t i = 0; i < n; i++)
      for (int64_t j = 0; j < n; j++) left[i * n + j] = right[i * n + j] = (GK_T)(i == j);
    for (int64_t k = 0; k + 1 < n; k++) {
      int64_t row = k, column = k;
      GK_T largest = 0;
      for (int64_t i = k; i < n; i++)
        for (int64_t j = k; j < n; j++)
          if (largest == largest && !(GK_F(fabs)(work[i * n + j]) <= largest)) { /* The first NaN wins. */
            largest = GK_F(fabs)(work[i * n + j]);
            row = i;
            column = j;
          }
      if (largest == 0) break;
      GK_NAME_exchange(work + k * n, work + row * n, n, 1);
      GK_NAME_exchange(left + k * n, left + row * n, n, 1);
      GK_NAME_exchange(work + k, work + column, n, n);
      GK_NAME_exchange(right + k * n, right + column * n, n, 1);
      for (int64_t i = k + 1; i < n; i++) {
        GK_T below = work[i * n + k] / work[k * n + k], beside = work[k * n + i] / work[k * n + k];
        GK_NAME_subtract(work + i * n + k + 1, work + k * n + k + 1, below, n - k - 1);
        GK_NAME_subtract(left + i * n, left + k * n, below, n);
        GK_NAME_subtract(right + i * n, right + k * n, beside, n);
      }
    }
  }
}
