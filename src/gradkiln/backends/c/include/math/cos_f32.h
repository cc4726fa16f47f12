GK_INLINE float gk_cos_f32(float x) {
  return gk_sine_wave_f32(fabsf(x), 1u);
}
