/* sigmoid(x) = c / (c + c 2^n exp(-r)), with r = x + n log(2) and c = 2^-52.
   Thanks to c, the denominator is finite until the result rounds to zero. At the lower limit it is infinite. */
GK_INLINE double gk_sigmoid_f64(double x) {
  const double c = 2.220446049250313e-16;
  /* Adding this rounds to a whole number, and leaves the exponent field of c 2^n in the low bits. */
  const double shifter = 6755399441055744.0 + 971.0;
  x = gk_saturate_f64(x, -745.8, 40.0);
  double shifted = gk_fma_f64(x, -1.4426950408889634, shifter);
  double r = gk_minus_ln2_f64(x, shifter - shifted);
  double exp_minus_r = 1.0 + gk_expm1_reduced_f64(-r);
  return c / gk_fma_f64(exp_minus_r, gk_from_bits_f64(gk_bits_f64(shifted) << 52), c);
}
