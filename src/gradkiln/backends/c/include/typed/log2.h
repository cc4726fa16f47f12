GK_INLINE GK_T GK_NAME(GK_T x) {
  return gk_log_scaled_GK_S(x, 1, 0, (GK_T)1.4426950408889634);
}
