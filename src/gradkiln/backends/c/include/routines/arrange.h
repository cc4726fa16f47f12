/* The sign and the place of each of `n` vectors of a group, by the rules in primitives/linalg/conventions.py. The values
   times `direction` increase from place to place. */
GK_INLINE void GK_NAME(const GK_T *values, const GK_T *vectors, GK_T *GK_RESTRICT signs, GK_T *GK_RESTRICT places,
                       GK_T *GK_RESTRICT leads, int64_t n, int64_t height, GK_T direction, int lanes) {
  GK_ROLLED for (int64_t j = 0; j < n; j++) {
    const GK_T *const x = vectors + j * height * lanes;
    GK_T largest[16], lead[16], sign[16];
    for (int l = 0; l < lanes; l++) largest[l] = lead[l] = 0, sign[l] = 1;
    GK_ROLLED for (int64_t i = 0; i < height; i++)
      for (int l = 0; l < lanes; l++) largest[l] = fabs(x[i * lanes + l]) > largest[l] ? fabs(x[i * lanes + l]) : largest[l];
    GK_ROLLED for (int64_t i = height - 1; i >= 0; i--) {
      const GK_T position = (GK_T)i;
      for (int l = 0; l < lanes; l++) {
        const int is_large = fabs(x[i * lanes + l]) >= 0.53 * largest[l];
        lead[l] = is_large ? position : lead[l];
        sign[l] = is_large ? x[i * lanes + l] : sign[l];
      }
    }
    const GK_T position = (GK_T)j, count = (GK_T)n;
    for (int l = 0; l < lanes; l++) signs[j * lanes + l] = copysign(1, sign[l]), leads[j * lanes + l] = lead[l] * count + position;
  }
  /* A place is the count of those that come before. NaN counts as zero, so that every place is filled. */
  GK_ROLLED for (int64_t j = 0; j < n; j++) {
    for (int l = 0; l < lanes; l++) places[j * lanes + l] = 0;
    GK_ROLLED for (int64_t i = 0; i < n; i++)
      for (int l = 0; l < lanes; l++) {
        const GK_T x = values[i * lanes + l] * direction, y = values[j * lanes + l] * direction;
        const GK_T other = x == x ? x : 0, own = y == y ? y : 0, if_equal = leads[i * lanes + l] < leads[j * lanes + l] ? 1 : 0;
        places[j * lanes + l] += other < own ? 1 : other == own ? if_equal : 0;
      }
  }
}
