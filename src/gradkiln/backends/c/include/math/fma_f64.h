/* a * b + c, fused only where the hardware does it: the library's emulation is far slower.
   Bit 3 of __ARM_FP is clear on Arm units with single precision only. */
GK_INLINE double gk_fma_f64(double a, double b, double c) {
#if defined(__FMA__) || defined(FP_FAST_FMA) || (defined(__ARM_FEATURE_FMA) && (__ARM_FP & 8))
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}
