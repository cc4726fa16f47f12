GK_INLINE float gk_tan_f32(float x) {
  return gk_sin_f32(x) / gk_cos_f32(x);
}
