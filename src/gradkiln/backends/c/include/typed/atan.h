/* The angle is measured from the nearest of 0, pi / 4 and pi / 2. */
GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T a = GK_F(fabs)(x), lower = (GK_T)0.41421356, upper = (GK_T)2.41421356;
  const GK_T rise = gk_blend_GK_S(a > upper, -1, gk_blend_GK_S(a > lower, a - 1, a));
  const GK_T run = gk_blend_GK_S(a > upper, a, gk_blend_GK_S(a > lower, a + 1, 1));
  const GK_T eighths = gk_blend_GK_S(a > upper, 2, gk_blend_GK_S(a > lower, 1, 0));
  /* What rounding takes from pi / 4. */
  const GK_T lost = (GK_T)(GK_SIZE == 4 ? -2.1855695e-08 : 3.061616997868383e-17);
  return GK_F(copysign)(eighths * (GK_T)0.7853981633974483 + (gk_atan_reduced_GK_S(rise / run) + eighths * lost), x);
}
