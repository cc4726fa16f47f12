GK_INLINE float gk_log_f32(float x) {
  /* A subnormal x is first multiplied by 2^23. */
  uint32_t subnormal = x < 1.1754944e-38f;
  float normal = gk_blend_f32(subnormal, x * 8388608.0f, x);
  uint32_t exponent = gk_log_exponent_f32(normal);
  float mantissa = gk_from_bits_f32(gk_bits_f32(normal) - ((exponent - 127u) << 23));
  float y = gk_log_reduced_f32(mantissa - 1.0f, exponent, gk_blend_f32(subnormal, 127.0f + 23.0f, 127.0f));
  y = gk_blend_f32(x < INFINITY, y, x);
  y = gk_blend_f32(x < 0.0f, NAN, y);
  return gk_blend_f32(x == 0.0f, -INFINITY, y);
}
