GK_INLINE GK_T GK_NAME(GK_T x) {
  const GK_T high = (GK_T)(GK_SIZE == 4 ? 0.301025390625 : 0.301029995663157);
  const GK_T low = (GK_T)(GK_SIZE == 4 ? 4.605038981195214e-06 : 8.241712586023572e-13);
  return gk_log_scaled_GK_S(x, high, low, (GK_T)0.4342944819032518);
}
