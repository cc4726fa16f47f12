/* condition ? a : b, for a condition of 0 or 1. Given ?: with a constant arm, GCC copies the code that follows
   into each arm, and then vectorises all the copies. */
GK_INLINE float gk_blend_f32(uint32_t condition, float a, float b) {
  uint32_t mask = 0u - condition;
  return gk_from_bits_f32((gk_bits_f32(a) & mask) | (gk_bits_f32(b) & ~mask));
}
