/* c[0] + c[1] x + c[2] x^2 + c[3] x^3, given x2 = x * x. Independent parts overlap (Estrin's scheme). */
GK_INLINE double gk_cubic_f64(const double *c, double x, double x2) {
  return gk_fma_f64(gk_fma_f64(c[3], x, c[2]), x2, gk_fma_f64(c[1], x, c[0]));
}
