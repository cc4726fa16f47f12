/* Copies a group's columns to `count` matrices, whose elements lie `down` and `across` apart. The first `arranged`
   columns are multiplied by their `signs` and go to their `places`, if these are given. */
GK_INLINE void GK_NAME(GK_T *GK_RESTRICT out, const double *group, const double *signs, const double *places,
                       const double *spoiled, int64_t count, int64_t height, int64_t width, int64_t arranged,
                       int64_t down, int64_t across, int lanes) {
  const int64_t used = count < lanes ? count : lanes;
  GK_ROLLED for (int l = 0; l < used; l++, out += height * width)
    GK_ROLLED for (int64_t j = 0; j < width; j++) {
      const double sign = j < arranged && signs ? signs[j * lanes + l] : 1;
      GK_T *const column = out + (j < arranged && places ? (int64_t)places[j * lanes + l] : j) * across;
      for (int64_t i = 0; i < height; i++)
        column[i * down] = (GK_T)(group[(j * height + i) * lanes + l] * sign + spoiled[l]);
    }
}
