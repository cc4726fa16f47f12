/* The addition formula for x = n log(2) / 2 + r, whose first term has the tanh (2^n - 1) / (2^n + 1).
   The result is exactly odd and never beyond 1; at the limits, 2^n - 1 and 2^n + 1 round to the same size. */
GK_INLINE float gk_tanh_f32(float x) {
  static const float p[] = {1.0f, -0.33331272f, 0.13110621f};
  /* Adding this rounds to a whole number, and leaves the exponent field of 2^n in the low bits. */
  const float shifter = 12582912.0f + 127.0f;
  x = gk_saturate_f32(x, -10.0f, 10.0f);
  float shifted = gk_fma_f32(x, 2.88539f, shifter);
  /* One term of log(2) is enough: tanh flattens faster than the error grows with n. */
  float r = gk_fma_f32(shifted - shifter, -0.3465736f, x);
  float z = r * r;
  float tanh_r = r * gk_fma_f32(gk_fma_f32(p[2], z, p[1]), z, p[0]);
  float scale = gk_from_bits_f32(gk_bits_f32(shifted) << 23);
  /* 1 - scale is negated, not turned round, so that -0 keeps its sign. */
  float sum = 1.0f + scale, difference = 1.0f - scale;
  return gk_fma_f32(sum, tanh_r, -difference) / gk_fma_f32(-difference, tanh_r, sum);
}
