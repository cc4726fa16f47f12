/* atan(t) = t + t^3 p(t^2), for |t| <= tan(pi / 8). */
GK_INLINE float gk_atan_reduced_f32(float t) {
  static const float p[] = {-0.3333333f, 0.1999954f, -0.14263946f, 0.107436314f, -0.06451597f};
  float z = t * t;
  return gk_fma_f32(t * z, gk_fma_f32(gk_cubic_f32(p + 1, z, z * z), z, p[0]), t);
}
