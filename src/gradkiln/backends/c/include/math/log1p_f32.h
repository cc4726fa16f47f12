/* 1 + x = 2^n (1 + f). The rounded sum only chooses n: f = x 2^-n + (2^-n - 1) keeps the low bits of x. */
GK_INLINE float gk_log1p_f32(float x) {
  uint32_t exponent = gk_log_exponent_f32(1.0f + x);
  uint32_t shift = (exponent - 127u) << 23;
  /* For a huge x, 2^-n does not matter, and may have no exponent field. */
  float scale = gk_blend_f32(x < 1e30f, gk_from_bits_f32(gk_bits_f32(1.0f) - shift), 0.0f);
  float f = gk_from_bits_f32(gk_bits_f32(x) - shift) + (scale - 1.0f);
  float y = gk_log_reduced_f32(f, exponent, 127.0f);
  y = gk_blend_f32(x < INFINITY, y, x);
  y = gk_blend_f32(x < -1.0f, NAN, y);
  y = gk_blend_f32(x == -1.0f, -INFINITY, y);
  return gk_blend_f32(fabsf(x) < 1e-08f, x, y);
}
