/* Copies `count` rows of an n by n matrix into strips of its columns. The last strip is filled up with zeros. */
static void GK_NAME(const GK_T *GK_RESTRICT a, GK_T *GK_RESTRICT strips, int64_t count, int64_t n) {
  enum { strip = 32 };
  for (; count > 0; count--, a += n, strips += strip) {
    int64_t left = 0;
    for (; left + strip <= n; left += strip)
      for (int j = 0; j < strip; j++) strips[left * n + j] = a[left + j];
    for (int64_t j = 0; left < n && j < strip; j++) strips[left * n + j] = left + j < n ? a[left + j] : 0;
  }
}
