GK_INLINE double gk_near_sin_f64(double x) {
  return gk_from_bits_f64(gk_bits_f64(gk_near_wave_f64(fabs(x), 0u)) ^ (gk_bits_f64(x) >> 63 << 63));
}
