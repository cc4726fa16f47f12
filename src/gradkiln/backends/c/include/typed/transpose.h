/* to[column][row] = from[row][column], for at least 4 of each. The last block of a ragged edge overlaps its neighbour. */
GK_FUNCTION void GK_NAME(
    const GK_T *GK_RESTRICT from, int64_t from_stride, GK_T *GK_RESTRICT to, int64_t to_stride, int64_t rows, int64_t columns
) {
#if GK_SHUFFLES && GK_VECTOR_BYTES >= 32 && GK_SIZE >= 4
    typedef GK_T four __attribute__((vector_size(4 * GK_SIZE), aligned(GK_SIZE), may_alias));
    enum { height = 32 / GK_SIZE, line = 64 / GK_SIZE };
    if (rows >= height) {
        /* A band of columns uses up each cache line that is read. */
        for (int64_t band = 0; band < columns; band += line) for (int64_t i = 0; i < rows; i += height) {
            for (int64_t j = band; j < band + line && j < columns; j += 4) {
                int64_t row = i + height > rows ? rows - height : i, column = j + 4 > columns ? columns - 4 : j;
                const GK_T *in = from + row * from_stride + column;
                GK_T *out = to + column * to_stride + row;
#if GK_SIZE == 4
                typedef GK_T eight __attribute__((vector_size(32), aligned(4), may_alias));
#define GK_PAIR(k) __builtin_shufflevector( \
    *(const four *)(in + k * from_stride), *(const four *)(in + (k + 4) * from_stride), 0, 1, 2, 3, 4, 5, 6, 7)
                eight a = GK_PAIR(0), b = GK_PAIR(1), c = GK_PAIR(2), d = GK_PAIR(3);
#undef GK_PAIR
                eight low_ab = __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
                eight high_ab = __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
                eight low_cd = __builtin_shufflevector(c, d, 0, 8, 1, 9, 4, 12, 5, 13);
                eight high_cd = __builtin_shufflevector(c, d, 2, 10, 3, 11, 6, 14, 7, 15);
                *(eight *)out = __builtin_shufflevector(low_ab, low_cd, 0, 1, 8, 9, 4, 5, 12, 13);
                *(eight *)(out + to_stride) = __builtin_shufflevector(low_ab, low_cd, 2, 3, 10, 11, 6, 7, 14, 15);
                *(eight *)(out + 2 * to_stride) = __builtin_shufflevector(high_ab, high_cd, 0, 1, 8, 9, 4, 5, 12, 13);
                *(eight *)(out + 3 * to_stride) = __builtin_shufflevector(high_ab, high_cd, 2, 3, 10, 11, 6, 7, 14, 15);
#else
                four a = *(const four *)in, b = *(const four *)(in + from_stride);
                four c = *(const four *)(in + 2 * from_stride), d = *(const four *)(in + 3 * from_stride);
                four even_ab = __builtin_shufflevector(a, b, 0, 4, 2, 6), odd_ab = __builtin_shufflevector(a, b, 1, 5, 3, 7);
                four even_cd = __builtin_shufflevector(c, d, 0, 4, 2, 6), odd_cd = __builtin_shufflevector(c, d, 1, 5, 3, 7);
                *(four *)out = __builtin_shufflevector(even_ab, even_cd, 0, 1, 4, 5);
                *(four *)(out + to_stride) = __builtin_shufflevector(odd_ab, odd_cd, 0, 1, 4, 5);
                *(four *)(out + 2 * to_stride) = __builtin_shufflevector(even_ab, even_cd, 2, 3, 6, 7);
                *(four *)(out + 3 * to_stride) = __builtin_shufflevector(odd_ab, odd_cd, 2, 3, 6, 7);
#endif
            }
        }
        return;
    }
#endif
    for (int64_t band = 0; band < columns; band += 8) for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = band; column < band + 8 && column < columns; column++) {
            to[column * to_stride + row] = from[row * from_stride + column];
        }
    }
}
