/* sin(a + quadrant pi / 2), for a >= 0. */
GK_INLINE float gk_sine_wave_f32(float a, uint32_t quadrant) {
  static const float p[] = {-0.16666667f, 0.008333354f, -0.00019842385f, 2.726271e-06f};
  static const float q[] = {1.0f, -0.49999997f, 0.041666415f, -0.0013882116f, 2.4072817e-05f};
  uint64_t turns = gk_quarter_turns_f32(a);
  /* The signed distance to the nearest quarter turn, in three pieces. The first two convert to float exactly. */
  uint32_t low = (uint32_t)turns, high = (uint32_t)(turns >> 32) + (low >> 31) + 0x20000000u;
  int32_t distance = (int32_t)(high & 0x3fffffffu) - 0x20000000;
  float coarse = (float)distance, fine = (float)(distance - (int32_t)coarse);
  float rest = gk_fma_f32(fine, 1.4629181e-09f, coarse * -4.0709403e-17f);
  rest = gk_fma_f32((float)(int32_t)low, 3.4061217e-19f, rest);
  uint32_t direct = a < 1.0f;
  /* a - a makes the result NaN for an infinite or NaN argument. */
  float r = gk_blend_f32(direct, a, gk_fma_f32(coarse, 1.4629181e-09f, rest)) + (a - a);
  quadrant += gk_blend_u32(direct, 0u, high >> 30);
  float z = r * r, z2 = z * z;
  float sine = gk_fma_f32(r * z, gk_cubic_f32(p, z, z2), r), cosine = gk_fma_f32(z, gk_cubic_f32(q + 1, z, z2), q[0]);
  float y = gk_blend_f32(quadrant & 1u, cosine, sine);
  return gk_from_bits_f32(gk_bits_f32(y) ^ ((quadrant & 2u) << 30));
}
