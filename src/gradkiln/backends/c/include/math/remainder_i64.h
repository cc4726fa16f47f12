/* Has the divisor's sign, and is 0 where C's would trap. */
GK_INLINE int64_t gk_remainder_i64(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
