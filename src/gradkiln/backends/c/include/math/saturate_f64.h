/* x limited to [low, high]. NaN stays NaN. */
GK_INLINE double gk_saturate_f64(double x, double low, double high) {
  return gk_blend_f64(x < low, low, gk_blend_f64(x > high, high, x));
}
