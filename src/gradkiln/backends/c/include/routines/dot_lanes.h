/* In each lane, the dot product of two columns of a group. Long sums are blocked. */
GK_INLINE void GK_NAME(GK_T *GK_RESTRICT total, const GK_T *x, const GK_T *y, int64_t length, int lanes) {
  const int64_t block = length < 4096 ? 32 : 256; /* The error is least near the square root of the length. */
  GK_T part[16];
  for (int l = 0; l < lanes; l++) total[l] = 0;
  GK_ROLLED for (int64_t first = 0; first < length; first += block) {
    const int64_t end = first + block < length ? first + block : length;
    for (int l = 0; l < lanes; l++) part[l] = x[first * lanes + l] * y[first * lanes + l];
    GK_ROLLED for (int64_t i = first + 1; i < end; i++) {
      GK_IN_ORDER;
      for (int l = 0; l < lanes; l++) part[l] += x[i * lanes + l] * y[i * lanes + l];
    }
    for (int l = 0; l < lanes; l++) total[l] += part[l];
  }
}
