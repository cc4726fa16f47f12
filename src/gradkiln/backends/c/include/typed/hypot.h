/* Sides whose squares would overflow or underflow are first scaled by a power of two. */
GK_INLINE GK_T GK_NAME(GK_T x, GK_T y) {
  const GK_T limit = (GK_T)(GK_SIZE == 4 ? 1e18 : 1e150), infinity = (GK_T)INFINITY;
  const GK_T up = (GK_T)(GK_SIZE == 4 ? 1.2379400392853803e27 : 4.149515568880993e180), down = 1 / up; /* 2^90, 2^600 */
  x = GK_F(fabs)(x), y = GK_F(fabs)(y);
  const GK_T longer = x > y ? x : y;
  const GK_T scale = gk_blend_GK_S(longer > limit, down, gk_blend_GK_S(longer < 1 / limit, up, 1));
  const GK_T back = gk_blend_GK_S(longer > limit, up, gk_blend_GK_S(longer < 1 / limit, down, 1));
  const GK_T a = x * scale, b = y * scale, length = GK_F(sqrt)(gk_fma_GK_S(a, a, b * b)) * back;
  return gk_blend_GK_S(x == infinity, x, gk_blend_GK_S(y == infinity, y, length));
}
