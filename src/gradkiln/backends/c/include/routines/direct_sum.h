GK_INLINE void GK_NAME(const GK_T *x, GK_T *result, int64_t items, const int32_t *table) {
  (void)items;
  gk_direct_pooling_GK_S(x, result, table, 0);
}
