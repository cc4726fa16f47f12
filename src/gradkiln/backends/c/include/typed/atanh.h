GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T a = GK_F(fabs)(x);
  return GK_F(copysign)((GK_T)0.5 * gk_log1p_GK_S((a + a) / (1 - a)), x);
}
