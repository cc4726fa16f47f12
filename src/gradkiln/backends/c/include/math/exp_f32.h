/* exp(x) = 2^n exp(r), with r = x - n log(2) and |r| <= log(2) / 2. */
GK_INLINE float gk_exp_f32(float x) {
  /* Adding this rounds to a whole number, and leaves n plus twice the exponent bias in the low bits. */
  const float shifter = 12582912.0f + 254.0f;
  /* At the lower limit both scales are zero, so a masked input such as -inf makes no slow subnormal product. */
  x = gk_saturate_f32(x, -176.0f, 89.0f);
  float shifted = gk_fma_f32(x, 1.442695f, shifter);
  float excess = gk_expm1_reduced_f32(gk_minus_ln2_f32(x, shifted - shifter));
  /* 2^n in two halves, so that subnormal and infinite results come from the last product. */
  uint32_t whole = gk_bits_f32(shifted), part = whole >> 1;
  float scale = gk_from_bits_f32(part << 23);
  return gk_fma_f32(excess, scale, scale) * gk_from_bits_f32((whole - part) << 23);
}
