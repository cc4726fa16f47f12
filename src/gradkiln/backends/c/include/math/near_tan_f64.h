GK_INLINE double gk_near_tan_f64(double x) {
  return gk_near_sin_f64(x) / gk_near_cos_f64(x);
}
