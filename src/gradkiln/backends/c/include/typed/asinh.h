/* log(|x| + sqrt(x^2 + 1)) without cancellation, and log(2 |x|) before the square can overflow. */
GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T a = GK_F(fabs)(x), limit = (GK_T)1e18, square = a * a;
  const GK_T y = gk_log1p_GK_S(a + gk_blend_GK_S(a > limit, 0, square / (1 + GK_F(sqrt)(square + 1))));
  return GK_F(copysign)(y + gk_blend_GK_S(a > limit, (GK_T)0.6931471805599453, 0), x);
}
