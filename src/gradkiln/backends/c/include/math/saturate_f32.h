/* x limited to [low, high], where low < 0 < high. NaN stays NaN. */
GK_INLINE float gk_saturate_f32(float x, float low, float high) {
#if defined(__SSE4_1__) && !defined(__clang__)
  /* GCC does not use minps with a constant. The bits order positive floats as signed, negative ones as unsigned. */
  int32_t signed_bits = (int32_t)gk_bits_f32(x), top = (int32_t)gk_bits_f32(high);
  uint32_t bits = (uint32_t)(signed_bits < top ? signed_bits : top), bottom = gk_bits_f32(low);
  bits = bits < bottom ? bits : bottom;
#if defined(__AVX512F__)
  /* Here GCC makes all ones from a register's old value, so that each vector would wait for the one before. */
  return gk_from_bits_f32(x != x ? 0x7fc00000u : bits);
#else
  return gk_from_bits_f32(bits | (0u - (uint32_t)(x != x)));
#endif
#else
  x = gk_blend_f32(x > high, high, x);
  return gk_blend_f32(x < low, low, x);
#endif
}
