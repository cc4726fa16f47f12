/* The exponent field of the power of two that brings a positive, normal x into [sqrt(1/2), sqrt(2)). */
GK_INLINE uint32_t gk_log_exponent_f32(float x) {
  return (gk_bits_f32(x) + (gk_bits_f32(1.0f) - gk_bits_f32(0.70710677f))) >> 23;
}
