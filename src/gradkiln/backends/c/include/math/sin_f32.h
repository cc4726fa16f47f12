GK_INLINE float gk_sin_f32(float x) {
  return gk_from_bits_f32(gk_bits_f32(gk_sine_wave_f32(fabsf(x), 0u)) ^ (gk_bits_f32(x) & 0x80000000u));
}
