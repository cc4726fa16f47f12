/* c[0] + c[1] x + c[2] x^2 + c[3] x^3, given x2 = x * x. Independent parts overlap (Estrin's scheme). */
GK_INLINE float gk_cubic_f32(const float *c, float x, float x2) {
  return gk_fma_f32(gk_fma_f32(c[3], x, c[2]), x2, gk_fma_f32(c[1], x, c[0]));
}
