/* Reduces a vector's lanes, by joining its halves again and again. */
GK_INLINE GK_T GK_NAME(gk_vector_GK_S *total, int mode) {
#if GK_SHUFFLES
    gk_vector_GK_S high;
#define GK_HALVE(d) high = GK_LANES_WITH(GK_S, *total, *total, d, 1), gk_join_lanes_GK_S(total, &high, mode)
    GK_EACH_HALVING(GK_S, GK_HALVE);
#undef GK_HALVE
    return (*total)[0];
#else
    GK_T parts[GK_LANES(GK_S)];
    GK_STORE(GK_S, parts, *total);
    for (int d = GK_LANES(GK_S) / 2; d; d /= 2) {
        for (int i = 0; i < d; i++) parts[i] = gk_joined_GK_S(parts[i], parts[i + d], mode);
    }
    return parts[0];
#endif
}
