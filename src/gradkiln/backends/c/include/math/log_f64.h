GK_INLINE double gk_log_f64(double x) {
  /* A subnormal x is first multiplied by 2^52. */
  uint64_t subnormal = x < 2.2250738585072014e-308;
  double normal = gk_blend_f64(subnormal, x * 4503599627370496.0, x);
  uint64_t exponent = gk_log_exponent_f64(normal);
  double mantissa = gk_from_bits_f64(gk_bits_f64(normal) - ((exponent - 1023u) << 52));
  double y = gk_log_reduced_f64(mantissa - 1.0, exponent, gk_blend_f64(subnormal, 1023.0 + 52.0, 1023.0));
  y = gk_blend_f64(x < (double)INFINITY, y, x);
  y = gk_blend_f64(x < 0.0, (double)NAN, y);
  return gk_blend_f64(x == 0.0, -(double)INFINITY, y);
}
