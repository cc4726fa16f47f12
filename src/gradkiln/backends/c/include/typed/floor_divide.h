/* Python's rule: the quotient that goes with a remainder of the divisor's sign. */
GK_INLINE GK_T GK_NAME(GK_T a, GK_T b) {
    if (b == 0) return a / b;
    GK_T rest = GK_F(fmod)(a, b), quotient = (a - rest) / b;
    if (rest != 0 && (b < 0) != (rest < 0)) quotient -= 1;
    if (quotient == 0) return GK_F(copysign)(0, a / b);
    GK_T whole = GK_F(floor)(quotient);
    return quotient - whole > (GK_T)0.5f ? whole + 1 : whole;
}
