/* By repeated squaring. It wraps, so it serves every integer type. */
GK_INLINE uint64_t gk_power_u64(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
