/* Loads a vector with all but its last `count` lanes zero. */
GK_INLINE void GK_NAME(gk_vector_GK_S *vector, const GK_T *from, int count) {
    GK_LOAD(GK_S, *vector, from);
#if GK_VECTORS
    static const GK_T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    gk_vector_GK_S lanes;
    GK_LOAD(GK_S, lanes, numbers);
    typedef __typeof__(lanes < lanes) mask;
    *vector = (gk_vector_GK_S)((lanes >= (GK_T)(GK_LANES(GK_S) - count)) & (mask)*vector);
#else
    for (int l = 0; l < GK_LANES(GK_S) - count; l++) vector->lane[l] = 0;
#endif
}
