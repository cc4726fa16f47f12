/* What the integer layers share. Sums are unsigned, so that one which overflows wraps as it does in NumPy. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_BIG_ENDIAN)
#define GK_INTEGER_DSP
#define GK_DSP2(name, instruction) \
  GK_INLINE uint32_t name(uint32_t a) { uint32_t r; __asm__(instruction : "=r"(r) : "r"(a)); return r; }
#define GK_DSP4(name, instruction) \
  GK_INLINE uint32_t name(uint32_t sum, uint32_t a, uint32_t b) { \
    __asm__(instruction " %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b)); \
    return sum; \
  }
/* Bytes 0 and 2, or 1 and 3, of a word as its two halves; and products of halves. */
GK_DSP2(gk_even_signed, "sxtb16 %0, %1")
GK_DSP2(gk_odd_signed, "sxtb16 %0, %1, ror #8")
GK_DSP2(gk_even_unsigned, "uxtb16 %0, %1")
GK_DSP2(gk_odd_unsigned, "uxtb16 %0, %1, ror #8")
GK_DSP4(gk_add_both_products, "smlad")
GK_DSP4(gk_add_low_product, "smlabb")
GK_DSP4(gk_add_high_product, "smlatt")
#endif
#if defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__) || defined(_M_X64) || defined(_M_ARM64)
#define GK_INTEGER_VECTORS
#endif

GK_INLINE uint32_t gk_integer_word(const void *bytes) {
  uint32_t word;
#if defined(__GNUC__)
  __builtin_memcpy(&word, bytes, sizeof word); /* Also under -ffreestanding. */
#else
  memcpy(&word, bytes, sizeof word);
#endif
  return word;
}

GK_INLINE int32_t GK_NAME(int32_t a, int32_t b) { return a < b ? a : b; }
