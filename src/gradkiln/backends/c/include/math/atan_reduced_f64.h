/* atan(t) = t + t^3 p(t^2), for |t| <= tan(pi / 8). */
GK_INLINE double gk_atan_reduced_f64(double t) {
  static const double p[] = {-0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714,
      -0.0909090457366906, 0.07692183087342026, -0.06664509989818045, 0.058581362519061465, -0.05085383488842831,
      0.03922974453661223, -0.019174543572021332};
  double z = t * t, z2 = z * z;
  double upper = gk_fma_f64(gk_cubic_f64(p + 7, z, z2), z2 * z2, gk_cubic_f64(p + 3, z, z2));
  double lower = gk_fma_f64(gk_fma_f64(upper, z, p[2]), z2, gk_fma_f64(p[1], z, p[0]));
  return gk_fma_f64(t * z, lower, t);
}
