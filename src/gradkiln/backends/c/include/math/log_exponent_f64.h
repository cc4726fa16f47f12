/* The exponent field of the power of two that brings a positive, normal x into [sqrt(1/2), sqrt(2)). */
GK_INLINE uint64_t gk_log_exponent_f64(double x) {
  return (gk_bits_f64(x) + (gk_bits_f64(1.0) - gk_bits_f64(0.7071067811865476))) >> 52;
}
