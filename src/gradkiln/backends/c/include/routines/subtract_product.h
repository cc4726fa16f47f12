/* Takes factors @ rows from `height` rows of `block`. Rows of both lie `stride` apart. The factors of one row of the
   block lie `step` apart, and those of the next `down` further on. What does not fill a tile is done row by row. */
static void GK_NAME(GK_T *block, int64_t height, int64_t length, const GK_T *rows, int64_t stride,
                    const GK_T *factors, int64_t down, int64_t step, int64_t count) {
  int64_t tall = 0, wide = 0;
#if GK_VECTORS
  /* So many `terms` of one `band` of columns stay in the second-level cache while every tile takes them. */
  enum { lanes = GK_LANES(GK_S), terms = 64, band = 256 };
  tall = height - height % 4, wide = length - length % (2 * lanes);
  for (int64_t first = 0; first < count; first += terms) for (int64_t left = 0; left < wide; left += band) {
    const int64_t end = first + terms < count ? first + terms : count, right = left + band < wide ? left + band : wide;
    for (int64_t i = 0; i < tall; i += 4) for (int64_t j = left; j < right; j += 2 * lanes) {
#define GK_START(r) gk_vector_GK_S low##r = GK_ZERO, high##r = GK_ZERO
#define GK_TERM(r) GK_SPREAD(GK_S, x, factors[(i + r) * down + k * step]); \
    GK_MULTIPLY_ADD(GK_S, low##r, x, low); GK_MULTIPLY_ADD(GK_S, high##r, x, high)
#define GK_FINISH(r) GK_LOAD(GK_S, low, place); GK_LOAD(GK_S, high, place + lanes); \
    GK_STORE(GK_S, place, low - low##r); GK_STORE(GK_S, place + lanes, high - high##r)
      gk_vector_GK_S x, low, high;
      GK_START(0); GK_START(1); GK_START(2); GK_START(3);
      GK_ROLLED for (int64_t k = first; k < end; k++) {
        GK_LOAD(GK_S, low, rows + k * stride + j);
        GK_LOAD(GK_S, high, rows + k * stride + j + lanes);
        GK_TERM(0); GK_TERM(1); GK_TERM(2); GK_TERM(3);
      }
      GK_T *place = block + i * stride + j;
      GK_FINISH(0); place += stride; GK_FINISH(1); place += stride; GK_FINISH(2); place += stride; GK_FINISH(3);
#undef GK_START
#undef GK_TERM
#undef GK_FINISH
    }
  }
#endif
  for (int64_t i = wide < length ? 0 : tall; i < height; i++) {
    const int64_t done = i < tall ? wide : 0;
    gk_subtract_rows_GK_S(block + i * stride + done, length - done, rows + done, stride, factors + i * down, step, count);
  }
}
