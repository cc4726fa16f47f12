/* 1 + x = 2^n (1 + f). The rounded sum only chooses n: f = x 2^-n + (2^-n - 1) keeps the low bits of x. */
GK_INLINE double gk_log1p_f64(double x) {
  uint64_t exponent = gk_log_exponent_f64(1.0 + x);
  uint64_t shift = (exponent - 1023u) << 52;
  /* For a huge x, 2^-n does not matter, and may have no exponent field. */
  double scale = gk_blend_f64(x < 1e30, gk_from_bits_f64(gk_bits_f64(1.0) - shift), 0.0);
  double f = gk_from_bits_f64(gk_bits_f64(x) - shift) + (scale - 1.0);
  double y = gk_log_reduced_f64(f, exponent, 1023.0);
  y = gk_blend_f64(x < (double)INFINITY, y, x);
  y = gk_blend_f64(x < -1.0, (double)NAN, y);
  y = gk_blend_f64(x == -1.0, -(double)INFINITY, y);
  return gk_blend_f64(fabs(x) < 1e-17, x, y);
}
