/* sigmoid(x) = c / (c + c 2^n exp(-r)), with r = x + n log(2) and c = 2^-23.
   Thanks to c, the denominator is finite until the result rounds to zero. At the lower limit it is infinite. */
GK_INLINE float gk_sigmoid_f32(float x) {
  static const float p[] = {1.0f, -0.9999997f, 0.4999915f, -0.16667648f, 0.041897837f, -0.008289716f};
  const float c = 1.1920929e-07f;
  /* Adding this rounds to a whole number, and leaves the exponent field of c 2^n in the low bits. */
  const float shifter = 12582912.0f + 104.0f;
  x = gk_saturate_f32(x, -104.5f, 20.0f);
  float shifted = gk_fma_f32(x, -1.442695f, shifter);
  float r = gk_minus_ln2_f32(x, shifter - shifted);
  float upper = gk_fma_f32(gk_fma_f32(gk_fma_f32(p[5], r, p[4]), r, p[3]), r, p[2]);
  float exp_minus_r = gk_fma_f32(gk_fma_f32(upper, r, p[1]), r, p[0]);
  return c / gk_fma_f32(exp_minus_r, gk_from_bits_f32(gk_bits_f32(shifted) << 23), c);
}
