/* erf(a) = a + a p(a^2) below 1, and 1 - q(a - 1)^4 above: that root of erfc is smooth enough to need no exp. */
GK_INLINE float gk_erf_f32(float x) {
  static const float p[] = {0.12837912f, -0.3761232f, 0.112801135f, -0.026709218f, 0.0049149143f, -0.00056199374f};
  static const float q[] = {0.6297695f, -0.41548562f, 0.0043284944f, 0.050781697f, -0.0036450555f, -0.005617511f,
      0.0014261189f, -1.6030133e-05f, -1.933966e-05f};
  float a = fabsf(gk_saturate_f32(x, -4.0f, 4.0f));
  float z = a * a, t = a - 1.0f;
  float z2 = z * z, t2 = t * t, t4 = t2 * t2;
  float series = gk_fma_f32(gk_cubic_f32(p + 2, z, z2), z2, gk_fma_f32(p[1], z, p[0]));
  float root = gk_fma_f32(gk_fma_f32(gk_cubic_f32(q + 5, t, t2), t4, gk_cubic_f32(q + 1, t, t2)), t, q[0]);
  root *= root;
  return copysignf(gk_blend_f32(a < 1.0f, gk_fma_f32(a, series, a), gk_fma_f32(-root, root, 1.0f)), x);
}
