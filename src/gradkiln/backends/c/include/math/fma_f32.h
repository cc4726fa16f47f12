/* a * b + c, fused only where the hardware does it: the library's emulation is far slower. */
GK_INLINE float gk_fma_f32(float a, float b, float c) {
#if defined(__FMA__) || defined(FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}
