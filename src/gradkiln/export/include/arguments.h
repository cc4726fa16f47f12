/* Some 32-bit systems align a 64-bit word to 4 bytes, and what the compiler itself lays out must pass. */
typedef struct { char before; uint64_t word; } gk_word_alignment;
#define GK_WORD_ALIGNMENT offsetof(gk_word_alignment, word)

typedef struct {
  const void *start;
  size_t bytes, alignment;
  int is_written;
} gk_argument;

#ifdef GK_INTEGERS_ONLY
#define gk_is_arithmetic_as_written() 1 /* The test would link a library of floating-point routines. */
#else
/* Clang has no macro for these two flags, and they reach calls in spite of the pragma. They show when it takes the
   outcome of a comparison for granted. */
#if defined(__clang__)
#if __has_attribute(error)
#define GK_CAN_REFUSE
void gk_refuse(void) __attribute__((error(
    "-fno-honor-nans and -fno-honor-infinities give wrong results: add -fno-fast-math for this file")));
#endif
#endif

/* For flags and compilers that neither a macro gives away nor a pragma corrects, and for rounding modes. */
static int gk_is_arithmetic_as_written(void) {
  const volatile float quarter = 0.25f, three_quarters = 0.75f, not_a_number = NAN;
  const float shifter = 12582912.0f, down = quarter + shifter, up = three_quarters + shifter, same = not_a_number;
#ifdef GK_CAN_REFUSE
  const float size = fabsf(same);
  const int is_infinite = size == INFINITY, is_nan = size != size;
  if (__builtin_constant_p(is_infinite) || __builtin_constant_p(is_nan)) gk_refuse();
#endif
  return down - shifter == 0.0f && up - shifter == 1.0f && same != same;
}
#endif

/* Addresses are compared as integers: C does not order pointers into different objects. */
static int gk_check_call(const gk_argument *arguments, int count) {
  for (int i = 0; i < count; i++) {
    const uintptr_t start = (uintptr_t)arguments[i].start;
    if (!start) return MODEL_ERROR_NULL;
    if (start & (arguments[i].alignment - 1)) return MODEL_ERROR_ALIGNMENT;
    for (int j = 0; j < i; j++) {
      const uintptr_t other = (uintptr_t)arguments[j].start;
      const int overlap = start - other < arguments[j].bytes || other - start < arguments[i].bytes;
      if (overlap && (arguments[i].is_written || arguments[j].is_written)) return MODEL_ERROR_OVERLAP;
    }
  }
  return gk_is_arithmetic_as_written() ? MODEL_OK : MODEL_ERROR_ARITHMETIC;
}
