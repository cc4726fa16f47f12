/* Division by 0 gives 0 and by -1 wraps, where C's would trap. */
GK_INLINE int64_t gk_floor_divide_i64(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
