/* Folds as many vectors as each has lanes, to the same bits as one at a time would, in a third of the work. */
GK_INLINE void GK_NAME(gk_vector_GK_S *rows, int mode, GK_T *totals) {
#if GK_SHUFFLES
#define GK_HALVE(d) for (int r = 0; r < d; r++) { \
        const gk_vector_GK_S high = GK_LANES_WITH(GK_S, rows[r], rows[r + d], d, 1); \
        rows[r] = GK_LANES_WITH(GK_S, rows[r], rows[r + d], d, 0); \
        gk_join_lanes_GK_S(rows + r, &high, mode); \
    }
    GK_EACH_HALVING(GK_S, GK_HALVE);
#undef GK_HALVE
    GK_STORE(GK_S, totals, rows[0]);
#else
    for (int r = 0; r < GK_LANES(GK_S); r++) totals[r] = gk_fold_GK_S(rows + r, mode);
#endif
}
