/* n (high + low) + log(m) factor, for x = 2^n m. The product n high must be exact. */
GK_INLINE float gk_log_scaled_f32(float x, float high, float low, float factor) {
  uint32_t subnormal = x < 1.1754944e-38f;
  float normal = gk_blend_f32(subnormal, x * 8388608.0f, x);
  uint32_t exponent = gk_log_exponent_f32(normal);
  float mantissa = gk_from_bits_f32(gk_bits_f32(normal) - ((exponent - 127u) << 23));
  float n = gk_from_bits_f32(gk_bits_f32(8388608.0f) + exponent) - 8388608.0f - gk_blend_f32(subnormal, 150.0f, 127.0f);
  float y = gk_fma_f32(n, high, gk_fma_f32(gk_log_reduced_f32(mantissa - 1.0f, 0u, 0.0f), factor, n * low));
  y = gk_blend_f32(x < INFINITY, y, x);
  y = gk_blend_f32(x < 0.0f, NAN, y);
  return gk_blend_f32(x == 0.0f, -INFINITY, y);
}
