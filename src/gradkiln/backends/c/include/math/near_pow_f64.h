/* exp(y log|x|), with each leading term and its rounding error kept apart, so that 3^2 is 9. It is NaN where libm must
   answer: for an x that is not normal, a result beyond e^700 either way, or without a fused multiply-add. */
GK_INLINE double gk_near_pow_f64(double x, double y) {
  static const double q[] = {0.4, 0.28571428571429364, 0.22222222221655907, 0.181818183353876, 0.1538459496307413,
      0.13334804663624544, 0.11706237148811655, 0.11723170160841832};
  static const double p[] = {0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.0013888888888883833,
      0.00019841269874818667, 2.4801587325322916e-05, 2.755725540269172e-06, 2.755727388400081e-07,
      2.5105215970314236e-08, 2.091459776776291e-09};
  const double shifter = 6755399441055744.0, ln2 = 0.6931471805592082, ln2_lost = 7.371002565167799e-13;
  /* |x| = 2^n m, and log(m) = 2 s + 2 s^3 / 3 + s^5 q(s^2) for s = (m - 1) / (m + 1). */
  double a = fabs(x);
  uint64_t exponent = gk_log_exponent_f64(a);
  double m = gk_from_bits_f64(gk_bits_f64(a) - ((exponent - 1023u) << 52));
  double n = gk_from_bits_f64(gk_bits_f64(shifter) + exponent) - (shifter + 1023.0);
  double run = m + 1.0, inverse = 1.0 / run, s = (m - 1.0) * inverse, z = s * s, z2 = z * z, cube = s * z;
  double s_lost = gk_fma_f64(-s, m - (run - 1.0), gk_fma_f64(-s, run, m - 1.0)) * inverse;
  double cube_lost = gk_fma_f64(s, gk_fma_f64(s, s, -z), gk_fma_f64(s, z, -cube));
  double third = cube * 0.6666666666666666, third_lost = gk_fma_f64(cube, 0.6666666666666666, -third);
  third_lost = gk_fma_f64(cube_lost, 0.6666666666666666, gk_fma_f64(cube, 3.700743415417188e-17, third_lost));
  double first = n * ln2 + (s + s), second = first + third;
  double rest = ((n * ln2 - first) + (s + s)) + ((first - second) + third) + gk_fma_f64(n, ln2_lost, third_lost);
  rest = gk_fma_f64(s_lost + s_lost, 1.0 + z + z2, rest);
  rest = gk_fma_f64(cube * z, gk_fma_f64(gk_cubic_f64(q + 4, z, z2), z2 * z2, gk_cubic_f64(q, z, z2)), rest);
  double logarithm = second + rest, t = y * logarithm;
  double t_lost = gk_fma_f64(y, (second - logarithm) + rest, gk_fma_f64(y, logarithm, -t));
  /* t = k log(2) + r, and exp(r) = 1 + r + r^2 p(r). */
  double shifted = gk_fma_f64(t, 1.4426950408889634, shifter + 1023.0), k = shifted - (shifter + 1023.0);
  double r = gk_fma_f64(k, -ln2, t), r_lost = gk_fma_f64(k, -ln2_lost, t_lost), r2 = r * r, line = 1.0 + r;
  double upper = gk_fma_f64(gk_cubic_f64(p + 7, r, r2), r2 * r2, gk_cubic_f64(p + 3, r, r2));
  double curve = r2 * gk_fma_f64(gk_fma_f64(gk_fma_f64(upper, r, p[2]), r, p[1]), r, p[0]);
  double power = line + (curve + gk_fma_f64(r_lost, line + curve, (1.0 - line) + r));
  power *= gk_from_bits_f64(gk_bits_f64(shifted) << 52);
  /* A negative x needs a whole y, and passes its sign to an odd power. */
  double rounded = y + shifter;
  power = gk_from_bits_f64(gk_bits_f64(power) | (gk_bits_f64(x) & gk_bits_f64(rounded) << 63));
  uint64_t is_near = (fabs(t) < 700.0) & (fabs(y) < 1e15) & (a >= 2.2250738585072014e-308) & (a < 1e308);
#if !defined(__FMA__) && !defined(FP_FAST_FMA) && !(defined(__ARM_FEATURE_FMA) && (__ARM_FP & 8))
  is_near = 0u;
#endif
  return gk_blend_f64(is_near & ((x > 0.0) | (rounded - shifter == y)), power, (double)NAN);
}
