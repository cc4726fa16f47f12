/* log(2^(exponent - bias) (1 + f)), for 1 + f in [sqrt(1/2), sqrt(2)].
   With s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - s^2 p(s^2)): the leading term is exact. */
GK_INLINE float gk_log_reduced_f32(float f, uint32_t exponent, float bias) {
  static const float p[] = {0.66666776f, 0.39977577f, 0.2987106f};
  /* Adding to the bits of 2^23 converts a small integer with instructions that every vector unit has. */
  float n = gk_from_bits_f32(gk_bits_f32(8388608.0f) + exponent) - (8388608.0f + bias);
  float s = f / (2.0f + f);
  float z = s * s;
  float series = gk_fma_f32(gk_fma_f32(p[2], z, p[1]), z, p[0]);
  float correction = gk_fma_f32(s, gk_fma_f32(series, z, -f), n * 1.4286068e-06f);
  return gk_fma_f32(n, 0.69314575f, f + correction);
}
