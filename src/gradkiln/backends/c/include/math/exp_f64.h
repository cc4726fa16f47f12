/* exp(x) = 2^n exp(r), with r = x - n log(2) and |r| <= log(2) / 2. */
GK_INLINE double gk_exp_f64(double x) {
  /* Adding this rounds to a whole number, and leaves n plus twice the exponent bias in the low bits. */
  const double shifter = 6755399441055744.0 + 2046.0;
  /* At the lower limit both scales are zero, so a masked input such as -inf makes no slow subnormal product. */
  x = gk_saturate_f64(x, -1418.0, 710.0);
  double shifted = gk_fma_f64(x, 1.4426950408889634, shifter);
  double excess = gk_expm1_reduced_f64(gk_minus_ln2_f64(x, shifted - shifter));
  /* 2^n in two halves, so that subnormal and infinite results come from the last product. */
  uint64_t whole = gk_bits_f64(shifted), part = whole >> 1;
  double scale = gk_from_bits_f64(part << 52);
  return gk_fma_f64(excess, scale, scale) * gk_from_bits_f64((whole - part) << 52);
}
