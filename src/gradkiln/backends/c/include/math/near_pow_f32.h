/* exp(y log|x|) in double precision. It is NaN where libm must answer, as for 0^0. */
GK_INLINE float gk_near_pow_f32(float x, float y) {
  const double shifter = 6755399441055744.0, base = (double)x, exponent = (double)y, rounded = exponent + shifter;
  double power = gk_exp_f64(exponent * gk_log_f64(fabs(base)));
  /* A negative x needs a whole y, and passes its sign to an odd power. */
  power = gk_from_bits_f64(gk_bits_f64(power) | (gk_bits_f64(base) & gk_bits_f64(rounded) << 63));
  uint64_t is_near = (fabs(exponent) < 1e15) & ((base > 0.0) | (rounded - shifter == exponent));
  return (float)gk_blend_f64(is_near, power, (double)NAN);
}
