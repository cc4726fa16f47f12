/* exp(|x|) overflows before the result does, so near there it is the square of exp(|x| / 2). */
GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T a = GK_F(fabs)(x), half = (GK_T)0.5, limit = GK_SIZE == 4 ? 88 : 709;
  const GK_T power = gk_exp_GK_S(gk_blend_GK_S(a > limit, half * a, a));
  return gk_blend_GK_S(a > limit, half * power * power, half * (power + 1 / power));
}
