/* log(x + sqrt(x^2 - 1)) without cancellation, and log(2 x) before the square can overflow. */
GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T t = x - 1, limit = (GK_T)1e18;
  const GK_T y = gk_log1p_GK_S(t + gk_blend_GK_S(t > limit, 0, GK_F(sqrt)(gk_fma_GK_S(t, t, t + t))));
  return gk_blend_GK_S(t < 0, (GK_T)NAN, y + gk_blend_GK_S(t > limit, (GK_T)0.6931471805599453, 0));
}
