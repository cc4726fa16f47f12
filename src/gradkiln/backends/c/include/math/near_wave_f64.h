/* sin(a + quadrant pi / 2) for 0 <= a <= 10^6, and NaN beyond. */
GK_INLINE double gk_near_wave_f64(double a, uint64_t quadrant) {
  static const double p[] = {-0.16666666666666666, 0.008333333333333331, -0.00019841269841265017,
      2.755731921930192e-06, -2.5052106219521895e-08, 1.6058529572267877e-10, -7.586576588171073e-13};
  static const double q[] = {0.041666666666666664, -0.0013888888888887382, 2.480158729874307e-05,
      -2.7557317260008837e-07, 2.0876143827993133e-09, -1.1382456778061306e-11};
  /* Adding this rounds to a whole number of quarter turns, and leaves it in the low bits. */
  const double shifter = 6755399441055744.0;
  double shifted = gk_fma_f64(a, 0.6366197723675814, shifter), n = shifted - shifter;
  /* pi / 2 in four pieces. The first three have 33 bits, so that their products with n are exact, fused or not. */
  double first = gk_fma_f64(n, -1.5707963267341256, a), step = n * 6.077100506303966e-11, second = first - step;
  double rest = gk_fma_f64(n, -2.0222662487111665e-21, (first - second) - step);
  double r = second + gk_fma_f64(n, -8.4784276603689e-32, rest);
  double z = r * r, z2 = z * z, z4 = z2 * z2;
  double odd = gk_fma_f64(gk_fma_f64(p[6], z2, gk_fma_f64(p[5], z, p[4])), z4, gk_cubic_f64(p, z, z2));
  double even = gk_fma_f64(gk_fma_f64(q[5], z, q[4]), z4, gk_cubic_f64(q, z, z2));
  double sine = gk_fma_f64(r * z, odd, r), cosine = gk_fma_f64(z, gk_fma_f64(z, even, -0.5), 1.0);
  quadrant += gk_bits_f64(shifted);
  uint64_t takes_cosine = 0u - (quadrant & 1u);
  uint64_t bits = (gk_bits_f64(cosine) & takes_cosine) | (gk_bits_f64(sine) & ~takes_cosine);
  return gk_blend_f64(a <= 1e6, gk_from_bits_f64(bits ^ ((quadrant & 2u) << 62)), (double)NAN);
}
