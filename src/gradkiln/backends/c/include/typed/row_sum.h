/* The order of the additions depends on the count alone. */
GK_INLINE GK_T GK_NAME(const GK_T *row, int count) {
    enum { lanes = GK_LANES(GK_S) };
    gk_vector_GK_S even = GK_ZERO, odd = GK_ZERO;
    GK_T parts[lanes], rest = 0;
    int done = count / lanes * lanes;
    GK_LOAD(GK_S, even, row);
    if (count >= 2 * lanes) {
        GK_LOAD(GK_S, odd, row + lanes);
        for (int i = 2 * lanes; i + 2 * lanes <= count; i += 2 * lanes) {
            GK_ADD_FROM(GK_S, even, row + i);
            GK_ADD_FROM(GK_S, odd, row + i + lanes);
        }
        if (count / lanes % 2) GK_ADD_FROM(GK_S, even, row + done - lanes);
        GK_STORE(GK_S, parts, odd);
        GK_ADD_FROM(GK_S, even, parts);
    }
    for (int i = done; i < count; i++) rest += row[i];
#if GK_SHUFFLES
    GK_FOLD(GK_S, even, odd, even += odd);
    parts[0] = even[0];
#else
    GK_STORE(GK_S, parts, even);
    GK_UNROLL for (int width = lanes / 2; width; width /= 2) {
        GK_UNROLL for (int i = 0; i < width; i++) parts[i] += parts[i + width];
    }
#endif
    return done == count ? parts[0] : parts[0] + rest;
}
