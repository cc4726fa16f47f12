/* condition ? a : b, for a condition of 0 or 1. Given ?: with a constant arm, GCC copies the code that follows
   into each arm, and then vectorises all the copies. */
GK_INLINE double gk_blend_f64(uint64_t condition, double a, double b) {
#if defined(__SSE2__) && !defined(__SSE4_2__)
  /* Without 64-bit integer comparisons, GCC would not vectorise the mask at all. */
  return condition ? a : b;
#else
  uint64_t mask = 0u - condition;
  return gk_from_bits_f64((gk_bits_f64(a) & mask) | (gk_bits_f64(b) & ~mask));
#endif
}
