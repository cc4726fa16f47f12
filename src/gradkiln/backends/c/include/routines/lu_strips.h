/* Makes up to six rows of a strip: those of `source` that `order` names, less their `factors` times the first `terms`
   rows of `known`. The factors of one row lie `stride` before those of the next. */
static void GK_NAME_tile(GK_T *rows, int64_t height, const GK_T *source, const int64_t *order, const GK_T *factors,
                         int64_t stride, const GK_T *known, int64_t terms) {
  enum { strip = 32 };
#if GK_VECTORS
  /* As many sums as the registers hold. Rows beyond `height` repeat the first. */
  enum { lanes = GK_LANES(GK_S), is_wide = GK_REGISTERS >= 32 && 4 * lanes <= strip };
#define GK_EACH_ROW(step) step(0); step(1); step(2); step(3); step(4); step(5)
#define GK_START(r) const int64_t i##r = r < height ? r : 0; \
    const GK_T *const f##r = factors + i##r * stride, *const old##r = source + order[i##r] * strip + j; \
    gk_vector_GK_S a##r = GK_ZERO, b##r = GK_ZERO, c##r = GK_ZERO, d##r = GK_ZERO; \
    GK_PREFETCH(old##r); GK_PREFETCH(old##r + lanes); \
    if (is_wide) { GK_PREFETCH(old##r + 2 * lanes); GK_PREFETCH(old##r + 3 * lanes); }
#define GK_TERM(r) GK_SPREAD(GK_S, x, f##r[k]); GK_MULTIPLY_ADD(GK_S, a##r, x, a); GK_MULTIPLY_ADD(GK_S, b##r, x, b); \
    if (is_wide) { GK_MULTIPLY_ADD(GK_S, c##r, x, c); GK_MULTIPLY_ADD(GK_S, d##r, x, d); }
#define GK_TAKE(r, sum, place) GK_LOAD(GK_S, x, old##r + place); GK_STORE(GK_S, rows + i##r * strip + j + place, x - sum##r)
#define GK_FINISH(r) GK_TAKE(r, a, 0); GK_TAKE(r, b, lanes); \
    if (is_wide) { GK_TAKE(r, c, 2 * lanes); GK_TAKE(r, d, 3 * lanes); }
  GK_ROLLED for (int64_t j = 0; j < strip; j += is_wide ? 4 * lanes : 2 * lanes) {
    gk_vector_GK_S x, a, b, c = GK_ZERO, d = GK_ZERO;
    GK_EACH_ROW(GK_START);
    GK_ROLLED for (int64_t k = 0; k < terms; k++) {
      const GK_T *const row = known + k * strip + j;
      GK_LOAD(GK_S, a, row);
      GK_LOAD(GK_S, b, row + lanes);
      if (is_wide) GK_LOAD(GK_S, c, row + 2 * lanes);
      if (is_wide) GK_LOAD(GK_S, d, row + 3 * lanes);
      GK_EACH_ROW(GK_TERM);
    }
    GK_EACH_ROW(GK_FINISH);
  }
#undef GK_EACH_ROW
#undef GK_START
#undef GK_TERM
#undef GK_TAKE
#undef GK_FINISH
#else
  for (int64_t i = 0; i < height; i++) {
    for (int64_t j = 0; j < strip; j++) rows[i * strip + j] = source[order[i] * strip + j];
    gk_subtract_rows_GK_S(rows + i * strip, strip, known, strip, factors + i * stride, 1, terms);
  }
#endif
}

/* Applies a panel's exchanges and eliminations to the last `height` rows of `count` strips, each `full` rows long. The
   first `width` rows of the result belong to U, and also go to `upper`, whose rows are `length` long. */
static void GK_NAME(const GK_T *panel, const int64_t *order, const GK_T *source, GK_T *rows, GK_T *upper, int64_t count,
                    int64_t full, int64_t height, int64_t width, int64_t length) {
  enum { strip = 32, tile = 6 };
  for (; count > 0; count--, source += full * strip, rows += height * strip, upper += strip)
    for (int64_t top = 0, end; top < height; top = end) {
      const int64_t limit = top < width ? width : height;
      end = top + tile < limit ? top + tile : limit;
      GK_NAME_tile(rows + top * strip, end - top, source + (full - height) * strip, order + top, panel + top * width,
                   width, rows, top < width ? top : width);
      for (int64_t i = top; i < end && top < width; i++) {
        gk_subtract_rows_GK_S(rows + i * strip, strip, rows + top * strip, strip, panel + i * width + top, 1, i - top);
        for (int64_t j = 0; j < strip; j++) upper[i * length + j] = rows[i * strip + j];
      }
    }
}
