/* Has the divisor's sign. */
GK_INLINE GK_T GK_NAME(GK_T a, GK_T b) {
    GK_T rest = GK_F(fmod)(a, b);
    if (rest == 0) return GK_F(copysign)(0, b);
    return (b < 0) != (rest < 0) ? rest + b : rest;
}
