/* One step of a reduction: the sum if `mode` is 0, the larger if it is 1, and the smaller if -1. NaN wins. */
GK_INLINE GK_T GK_NAME(GK_T total, GK_T next, int mode) {
    return !mode ? total + next : (mode > 0 ? next > total : next < total) || next != next ? next : total;
}
