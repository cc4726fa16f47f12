GK_INLINE GK_T GK_NAME(GK_T x) {
  return 2 * gk_atan_GK_S(GK_F(sqrt)((1 - x) / (1 + x)));
}
