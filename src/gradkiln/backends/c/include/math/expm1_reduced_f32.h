/* expm1(r) = r + r^2 p(r), for |r| <= log(2) / 2. */
GK_INLINE float gk_expm1_reduced_f32(float r) {
  static const float p[] = {0.49999997f, 0.16666546f, 0.041667443f, 0.008366258f, 0.0013869782f};
  float r2 = r * r;
  float upper = gk_fma_f32(p[4], r2, gk_fma_f32(p[3], r, p[2]));
  return gk_fma_f32(gk_fma_f32(upper, r2, gk_fma_f32(p[1], r, p[0])), r2, r);
}
