GK_INLINE GK_T GK_NAME(GK_T x) {
  return gk_atan_GK_S(x / GK_F(sqrt)((1 - x) * (1 + x)));
}
