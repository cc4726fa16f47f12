/* x - n log(2), for a whole n that nearly cancels x. The first product is exact, fused or not. */
GK_INLINE double gk_minus_ln2_f64(double x, double n) {
  return gk_fma_f64(n, -7.371002565167799e-13, gk_fma_f64(n, -0.6931471805592082, x));
}
