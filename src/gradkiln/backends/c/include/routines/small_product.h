/* c = a b, or with `adds` c += a b. The rows of b and c have `columns` elements, which fill whole vectors. */
#define GK_ROW(r, rows, vectors) if (r < rows) { \
    GK_SPREAD(GK_S, x, at[r * row_step]); \
    GK_MULTIPLY_ADD(GK_S, first##r, x, left); if (vectors > 1) GK_MULTIPLY_ADD(GK_S, second##r, x, right); }
#define GK_KEEP(r, rows, vectors) if (r < rows) { \
    GK_T *to = c + (row + r) * columns + column; \
    if (adds) { GK_ADD_FROM(GK_S, first##r, to); if (vectors > 1) GK_ADD_FROM(GK_S, second##r, to + lanes); } \
    GK_STORE(GK_S, to, first##r); if (vectors > 1) GK_STORE(GK_S, to + lanes, second##r); }
#define GK_SUMS(r, rows, vectors) gk_vector_GK_S first##r = GK_ZERO, second##r = GK_ZERO;
#define GK_EACH(do_, m, n) do_(0, m, n) do_(1, m, n) do_(2, m, n) do_(3, m, n) do_(4, m, n) do_(5, m, n)
#define GK_TILE(rows, vectors) { \
    GK_EACH(GK_SUMS, rows, vectors) \
    const GK_T *at = a + row * row_step, *from = b + column; \
    GK_ROLLED for (int64_t k = 0; k < depth; k++, at += depth_step, from += columns) { \
      gk_vector_GK_S x, left, right; \
      GK_LOAD(GK_S, left, from); GK_LOAD(GK_S, right, from + (vectors - 1) * lanes); \
      GK_HOLD(left); GK_HOLD(right); \
      GK_EACH(GK_ROW, rows, vectors) \
    } \
    GK_EACH(GK_KEEP, rows, vectors) }
#define GK_TILES(rows) { \
    int64_t column = 0; \
    for (; column + 2 * lanes <= columns; column += 2 * lanes) GK_TILE(rows, 2) \
    if (column < columns) GK_TILE(rows, 1) \
    row += rows; }
GK_FUNCTION void GK_NAME(GK_T *c, const GK_T *a, const GK_T *b, int64_t rows, int64_t columns, int64_t depth,
                         int64_t row_step, int64_t depth_step, int adds) {
  const int lanes = GK_LANES(GK_S);
  int64_t row = 0;
  while (rows - row > 8 || rows - row == 6 || rows - row == 7) GK_TILES(6)
  while (rows - row >= 4) GK_TILES(4)
  while (row < rows) GK_TILES(1)
}
#undef GK_ROW
#undef GK_KEEP
#undef GK_SUMS
#undef GK_EACH
#undef GK_TILE
#undef GK_TILES
