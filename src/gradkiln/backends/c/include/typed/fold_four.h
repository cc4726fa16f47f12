/* The sums of four vectors of eight lanes. Only the last step crosses between a vector's halves, which is slow. */
GK_INLINE void GK_NAME(gk_vector_GK_S *rows, GK_T *totals) {
#if GK_SHUFFLES
#define GK_PAIRS(a, b, d) (GK_LANES_WITH(GK_S, a, b, d, 0) + GK_LANES_WITH(GK_S, a, b, d, 1))
    const gk_vector_GK_S low = GK_PAIRS(rows[0], rows[1], 1), high = GK_PAIRS(rows[2], rows[3], 1);
    gk_vector_GK_S all = GK_PAIRS(low, high, 2);
#undef GK_PAIRS
    all += GK_LANES_WITH(GK_S, all, all, 4, 1);
    memcpy(totals, &all, 4 * sizeof(GK_T));
#else
    for (int r = 0; r < 4; r++) totals[r] = gk_fold_GK_S(rows + r, 0);
#endif
}
