/* Makes each matrix of a group the identity. */
GK_INLINE void GK_NAME(GK_T *group, int64_t height, int64_t width, int lanes) {
  for (int64_t i = 0; i < height * width * lanes; i++) group[i] = 0;
  GK_ROLLED for (int64_t j = 0; j < width; j++)
    for (int l = 0; l < lanes; l++) group[(j * height + j) * lanes + l] = 1;
}
