/* expm1(x) = 2^n expm1(r) + (2^n - 1), with r = x - n log(2) and |r| <= log(2) / 2. */
GK_INLINE double gk_expm1_f64(double x) {
  /* Adding this rounds to a whole number, and leaves the exponent field of 2^(n - 1) in the low bits. */
  const double shifter = 6755399441055744.0 + 1022.0;
  double limited = gk_saturate_f64(x, -40.0, 710.0);
  double shifted = gk_fma_f64(limited, 1.4426950408889634, shifter);
  double excess = gk_expm1_reduced_f64(gk_minus_ln2_f64(limited, shifted - shifter));
  /* Work on half the result: 2^n overflows before expm1(x) does. */
  double scale = gk_from_bits_f64(gk_bits_f64(shifted) << 52);
  double y = gk_fma_f64(excess, scale, scale - 0.5);
  /* Halving would cost a tiny x its last bit, and -0 its sign. */
  return gk_blend_f64(fabs(x) < 1e-17, x, y + y);
}
