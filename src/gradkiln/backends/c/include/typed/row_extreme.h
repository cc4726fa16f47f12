/* The largest of at least a vector's worth of elements, or with sign -1 the smallest. NaN wins. */
GK_INLINE GK_T GK_NAME(const GK_T *row, int count, int sign) {
#if GK_VECTORS
    enum { lanes = GK_LANES(GK_S) };
    gk_vector_GK_S best, next;
    typedef __typeof__(best < next) mask;
    mask wins;
#define GK_KEEP_BEST() \
    (wins = (sign > 0 ? next > best : next < best) | (next != next), \
     best = (gk_vector_GK_S)((wins & (mask)next) | (~wins & (mask)best)))
    GK_LOAD(GK_S, best, row + count - lanes);
    for (int i = 0; i + lanes < count; i += lanes) GK_LOAD(GK_S, next, row + i), GK_KEEP_BEST();
#if GK_SHUFFLES
    GK_FOLD(GK_S, best, next, GK_KEEP_BEST());
    count = 1;
#else
    count = lanes;
#endif
#undef GK_KEEP_BEST
    GK_T parts[lanes];
    GK_STORE(GK_S, parts, best);
    row = parts;
#endif
    GK_T result = row[0];
    for (int i = 1; i < count; i++) {
        if ((sign > 0 ? row[i] > result : row[i] < result) || row[i] != row[i]) result = row[i];
    }
    return result;
}
