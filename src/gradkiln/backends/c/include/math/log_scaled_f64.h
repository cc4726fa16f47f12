/* n (high + low) + log(m) factor, for x = 2^n m. The product n high must be exact. */
GK_INLINE double gk_log_scaled_f64(double x, double high, double low, double factor) {
  const double shifter = 4503599627370496.0;
  uint64_t subnormal = x < 2.2250738585072014e-308;
  double normal = gk_blend_f64(subnormal, x * shifter, x);
  uint64_t exponent = gk_log_exponent_f64(normal);
  double mantissa = gk_from_bits_f64(gk_bits_f64(normal) - ((exponent - 1023u) << 52));
  double n = gk_from_bits_f64(gk_bits_f64(shifter) + exponent) - shifter - gk_blend_f64(subnormal, 1075.0, 1023.0);
  double y = gk_fma_f64(n, high, gk_fma_f64(gk_log_reduced_f64(mantissa - 1.0, 0u, 0.0), factor, n * low));
  y = gk_blend_f64(x < (double)INFINITY, y, x);
  y = gk_blend_f64(x < 0.0, (double)NAN, y);
  return gk_blend_f64(x == 0.0, -(double)INFINITY, y);
}
