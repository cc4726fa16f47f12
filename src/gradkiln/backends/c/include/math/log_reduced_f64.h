/* log(2^(exponent - bias) (1 + f)), for 1 + f in [sqrt(1/2), sqrt(2)].
   With s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - s^2 p(s^2)): the leading term is exact. */
GK_INLINE double gk_log_reduced_f64(double f, uint64_t exponent, double bias) {
  static const double p[] = {0.6666666666666734, 0.3999999999941628, 0.28571428742162064, 0.2222219858707495,
      0.1818356396896078, 0.15314052172200657, 0.14795996677004};
  /* Adding to the bits of 2^52 converts a small integer with instructions that every vector unit has. */
  double n = gk_from_bits_f64(gk_bits_f64(4503599627370496.0) + exponent) - (4503599627370496.0 + bias);
  double s = f / (2.0 + f);
  double z = s * s;
  double z2 = z * z;
  double series = gk_fma_f64(gk_fma_f64(p[6], z2, gk_fma_f64(p[5], z, p[4])), z2 * z2, gk_cubic_f64(p, z, z2));
  double correction = gk_fma_f64(s, gk_fma_f64(series, z, -f), n * 7.371002565167799e-13);
  return gk_fma_f64(n, 0.6931471805592082, f + correction);
}
