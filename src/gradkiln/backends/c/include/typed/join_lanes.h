/* A step of a reduction in each lane. */
GK_INLINE void GK_NAME(gk_vector_GK_S *total, const gk_vector_GK_S *next, int mode) {
#if GK_VECTORS
    typedef __typeof__(*total < *next) mask;
    const mask wins = (mode > 0 ? *next > *total : *next < *total) | (*next != *next);
    *total = mode ? (gk_vector_GK_S)((wins & (mask)*next) | (~wins & (mask)*total)) : *total + *next;
#else
    GK_EACH_LANE(GK_S, total->lane[l] = gk_joined_GK_S(total->lane[l], next->lane[l], mode));
#endif
}
