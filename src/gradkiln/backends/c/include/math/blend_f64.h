/* condition ? a : b, for a condition of 0 or 1. Given ?: with a constant arm, GCC copies the code that follows
   into each arm, and then vectorises all the copies. */
GK_INLINE double gk_blend_f64(uint64_t condition, double a, double b) {
  uint64_t mask = 0u - condition;
  return gk_from_bits_f64((gk_bits_f64(a) & mask) | (gk_bits_f64(b) & ~mask));
}
