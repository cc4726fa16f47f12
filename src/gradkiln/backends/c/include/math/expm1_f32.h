/* expm1(x) = 2^n expm1(r) + (2^n - 1), with r = x - n log(2) and |r| <= log(2) / 2. */
GK_INLINE float gk_expm1_f32(float x) {
  /* Adding this rounds to a whole number, and leaves the exponent field of 2^(n - 1) in the low bits. */
  const float shifter = 12582912.0f + 126.0f;
  float limited = gk_saturate_f32(x, -20.0f, 89.0f);
  float shifted = gk_fma_f32(limited, 1.442695f, shifter);
  float excess = gk_expm1_reduced_f32(gk_minus_ln2_f32(limited, shifted - shifter));
  /* Work on half the result: 2^n overflows before expm1(x) does. */
  float scale = gk_from_bits_f32(gk_bits_f32(shifted) << 23);
  float y = gk_fma_f32(excess, scale, scale - 0.5f);
  /* Halving would cost a tiny x its last bit, and -0 its sign. */
  return gk_blend_f32(fabsf(x) < 1e-08f, x, y + y);
}
