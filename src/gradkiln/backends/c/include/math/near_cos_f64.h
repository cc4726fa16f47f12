GK_INLINE double gk_near_cos_f64(double x) {
  return gk_near_wave_f64(fabs(x), 1u);
}
