/* x - n log(2), for a whole n that nearly cancels x. The first product is exact, fused or not. */
GK_INLINE float gk_minus_ln2_f32(float x, float n) {
  return gk_fma_f32(n, -1.4286068e-06f, gk_fma_f32(n, -0.69314575f, x));
}
