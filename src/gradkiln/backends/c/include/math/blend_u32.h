/* condition ? a : b, for a condition of 0 or 1, with no branch for the compiler to copy code into. */
GK_INLINE uint32_t gk_blend_u32(uint32_t condition, uint32_t a, uint32_t b) {
  return a ^ ((a ^ b) & (condition - 1u));
}
