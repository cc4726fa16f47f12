/* expm1(r) = r + r^2 p(r), for |r| <= log(2) / 2. */
GK_INLINE double gk_expm1_reduced_f64(double r) {
  static const double p[] = {0.5000000000000006, 0.1666666666666665, 0.04166666666657631, 0.008333333333360475,
      0.0013888888931371612, 0.00019841269769290936, 2.480150563569494e-05, 2.7557370442850133e-06,
      2.7625877425778846e-07, 2.5063711151279706e-08};
  double r2 = r * r;
  double upper = gk_fma_f64(gk_cubic_f64(p + 6, r, r2), r2 * r2, gk_cubic_f64(p + 2, r, r2));
  return gk_fma_f64(gk_fma_f64(upper, r2, gk_fma_f64(p[1], r, p[0])), r2, r);
}
