/* x limited to [low, high], where low < 0 < high. NaN stays NaN. */
GK_INLINE float gk_saturate_f32(float x, float low, float high) {
#if defined(__SSE4_1__) && !defined(__clang__)
  /* GCC does not use minps with a constant. The bits order positive floats as signed, negative ones as unsigned. */
  int32_t signed_bits = (int32_t)gk_bits_f32(x), top = (int32_t)gk_bits_f32(high);
  uint32_t bits = (uint32_t)(signed_bits < top ? signed_bits : top), bottom = gk_bits_f32(low);
  return gk_from_bits_f32((bits < bottom ? bits : bottom) | (0u - (uint32_t)(x != x)));
#else
  x = gk_blend_f32(x > high, high, x);
  return gk_blend_f32(x < low, low, x);
#endif
}
