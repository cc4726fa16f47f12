/* The addition formula for x = n log(2) / 2 + r, whose first term has the tanh (2^n - 1) / (2^n + 1).
   The result is exactly odd and never beyond 1; at the limits, 2^n - 1 and 2^n + 1 round to the same size. */
GK_INLINE double gk_tanh_f64(double x) {
  static const double p[] = {1.0, -0.3333333333333249, 0.1333333333278476, -0.05396825278337952, 0.021869370799060303,
      -0.008857311205742267, 0.0034448644335901245};
  /* Adding this rounds to a whole number, and leaves the exponent field of 2^n in the low bits. */
  const double shifter = 6755399441055744.0 + 1023.0;
  x = gk_saturate_f64(x, -20.0, 20.0);
  double shifted = gk_fma_f64(x, 2.8853900817779268, shifter);
  /* One term of log(2) is enough: tanh flattens faster than the error grows with n. */
  double r = gk_fma_f64(shifted - shifter, -0.34657359027997264, x);
  double z = r * r;
  double z2 = z * z;
  double upper = gk_fma_f64(gk_cubic_f64(p + 3, z, z2), z2, gk_fma_f64(p[2], z, p[1]));
  double tanh_r = r * gk_fma_f64(upper, z, p[0]);
  double scale = gk_from_bits_f64(gk_bits_f64(shifted) << 52);
  /* 1 - scale is negated, not turned round, so that -0 keeps its sign. */
  double sum = 1.0 + scale, difference = 1.0 - scale;
  return gk_fma_f64(sum, tanh_r, -difference) / gk_fma_f64(-difference, tanh_r, sum);
}
