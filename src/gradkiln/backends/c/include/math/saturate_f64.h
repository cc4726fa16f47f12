/* x limited to [low, high], where low < 0 < high. NaN stays NaN. */
GK_INLINE double gk_saturate_f64(double x, double low, double high) {
  x = gk_blend_f64(x > high, high, x);
  return gk_blend_f64(x < low, low, x);
}
