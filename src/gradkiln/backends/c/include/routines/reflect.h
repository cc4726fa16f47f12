/* Applies I - weight v vᵀ to the `length` elements from `y` on, in `count` columns of a group. The first element of v
   is taken as one. */
GK_INLINE void GK_NAME(GK_T *y, int64_t count, int64_t height, const GK_T *v, const GK_T *weight, int64_t length,
                       int lanes) {
  GK_ROLLED for (int64_t j = 0; j < count; j++, y += height * lanes) {
    GK_T along[16];
    gk_dot_lanes_GK_S(along, v + lanes, y + lanes, length - 1, lanes);
    GK_INDEPENDENT for (int l = 0; l < lanes; l++) {
      along[l] = (along[l] + y[l]) * weight[l];
      y[l] -= along[l];
    }
    GK_INDEPENDENT GK_ROLLED for (int64_t i = 1; i < length; i++) {
      if (height < 32) GK_IN_ORDER; /* Vectors along so short a column would wait for the single stores before them. */
      GK_INDEPENDENT for (int l = 0; l < lanes; l++) y[i * lanes + l] -= along[l] * v[i * lanes + l];
    }
  }
}
