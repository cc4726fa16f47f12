GK_INLINE GK_T GK_NAME(GK_T y, GK_T x) {
  const GK_T rise = GK_F(fabs)(y), run = GK_F(fabs)(x);
  /* Two zeros, or two infinities, have no quotient. */
  const GK_T angle = gk_atan_GK_S(gk_blend_GK_S(rise == run, gk_blend_GK_S(run == 0, 0, 1), rise / run));
  const GK_T lost = (GK_T)(GK_SIZE == 4 ? -8.742278e-08 : 1.2246467991473532e-16); /* By rounding pi. */
  const GK_T opposite = (GK_T)3.141592653589793 - (angle - lost);
  return GK_F(copysign)(gk_blend_GK_S(GK_F(copysign)(1, x) < 0, opposite, angle), y);
}
