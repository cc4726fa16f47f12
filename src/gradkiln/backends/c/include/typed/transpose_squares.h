/* to[column][row] = from[row][column], for at least a vector's lanes of each. A square fills half the registers of a
   processor with 64-byte vectors. The last square of a ragged edge overlaps its neighbour. */
GK_FUNCTION void GK_NAME(
    const GK_T *GK_RESTRICT from, int64_t from_stride, GK_T *GK_RESTRICT to, int64_t to_stride, int64_t rows, int64_t columns
) {
    enum { side = GK_LANES(GK_S) };
    for (int64_t j = 0; j < columns; j += side) for (int64_t i = 0; i < rows; i += side) {
        const int64_t row = i + side > rows ? rows - side : i, column = j + side > columns ? columns - side : j;
        const GK_T *in = from + row * from_stride + column;
        GK_T *out = to + column * to_stride + row;
#if GK_SHUFFLES
        gk_vector_GK_S square[side];
        GK_UNROLL for (int r = 0; r < side; r++, in += from_stride) GK_LOAD(GK_S, square[r], in);
#define GK_EXCHANGE(d) GK_UNROLL for (int pair = 0; pair < side / 2; pair++) { \
            gk_vector_GK_S *const first = square + pair / d * d + pair, upper = *first, lower = first[d % side]; \
            first[0] = GK_LANES_WITH(GK_S, upper, lower, d, 0); \
            first[d % side] = GK_LANES_WITH(GK_S, upper, lower, d, 1); \
        }
        GK_EACH_HALVING(GK_S, GK_EXCHANGE);
#undef GK_EXCHANGE
        GK_UNROLL for (int r = 0; r < side; r++, out += to_stride) GK_STORE(GK_S, out, square[r]);
#else
        for (int r = 0; r < side; r++) for (int c = 0; c < side; c++) out[c * to_stride + r] = in[r * from_stride + c];
#endif
    }
}
