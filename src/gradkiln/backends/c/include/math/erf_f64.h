/* erf(a) = a + a p(a^2) below 1, and 1 - q(a - 1)^8 above: that root of erfc is smooth enough to need no exp. */
GK_INLINE double gk_erf_f64(double x) {
  static const double p[] = {0.12837916709551256, -0.37612638903183343, 0.11283791670936949, -0.02686617064195855,
      0.005223977596726496, -0.0008548325484237606, 0.00012055280461363872, -1.4924464664037002e-05,
      1.6444134175982496e-06, -1.6183828168272254e-07, 1.3615819360810492e-08, -7.605828232612097e-10};
  static const double q[] = {0.7935801874438461, -0.2617790418255843, -0.04045750261174919, 0.01871814427796794,
      0.002603547057082238, -0.0012935950344556998, -2.531610337358714e-05, 5.086116739486064e-05,
      -4.522905005947657e-06, -4.0584536744613925e-08, -1.3370726693168707e-07, 1.9006090309462796e-08,
      1.2823193628484974e-08, -5.562759498706387e-09, 1.1305324505398724e-09, -1.4293801591015825e-10,
      1.1025409505183124e-11, -3.991446283373162e-13};
  double a = fabs(gk_saturate_f64(x, -6.0, 6.0));
  double z = a * a, t = a - 1.0;
  double z2 = z * z, z4 = z2 * z2, t2 = t * t, t4 = t2 * t2;
  double series = gk_fma_f64(gk_cubic_f64(p + 8, z, z2), z4, gk_cubic_f64(p + 4, z, z2));
  series = gk_fma_f64(series, z4, gk_cubic_f64(p, z, z2));
  double root = gk_fma_f64(gk_cubic_f64(q + 14, t, t2), t4, gk_cubic_f64(q + 10, t, t2));
  root = gk_fma_f64(gk_fma_f64(root, t4, gk_cubic_f64(q + 6, t, t2)), t4, gk_cubic_f64(q + 2, t, t2));
  root = gk_fma_f64(gk_fma_f64(root, t, q[1]), t, q[0]);
  root *= root;
  root *= root;
  return copysign(gk_blend_f64(a < 1.0, gk_fma_f64(a, series, a), gk_fma_f64(-root, root, 1.0)), x);
}
