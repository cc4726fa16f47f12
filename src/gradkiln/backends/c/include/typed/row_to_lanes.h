/* Reduces at least a vector's worth of elements to one vector. Returns the sum of a sum's odd elements.
   The order of the additions depends on the count alone. */
GK_INLINE GK_T GK_NAME(const GK_T *row, int count, int mode, gk_vector_GK_S *even) {
    enum { lanes = GK_LANES(GK_S) };
    const int done = count / lanes * lanes;
    gk_vector_GK_S odd, next;
    GK_T rest = 0;
    GK_LOAD(GK_S, *even, row);
    if (count >= 2 * lanes) {
        GK_LOAD(GK_S, odd, row + lanes);
        for (int i = 2 * lanes; i + 2 * lanes <= count; i += 2 * lanes) {
            GK_LOAD(GK_S, next, row + i);
            gk_join_lanes_GK_S(even, &next, mode);
            GK_LOAD(GK_S, next, row + i + lanes);
            gk_join_lanes_GK_S(&odd, &next, mode);
        }
        if (count / lanes % 2) {
            GK_LOAD(GK_S, next, row + done - lanes);
            gk_join_lanes_GK_S(even, &next, mode);
        }
        gk_join_lanes_GK_S(even, &odd, mode);
    }
    if (mode && done < count) { /* An extreme may see an element twice. */
        GK_LOAD(GK_S, next, row + count - lanes);
        gk_join_lanes_GK_S(even, &next, mode);
    }
    for (int i = done; !mode && i < count; i++) rest += row[i];
    return rest;
}
