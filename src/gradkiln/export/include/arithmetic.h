/* The math routines round by adding a large number and taking it away again, and every kernel passes NaN on. So the
   compiler must keep arithmetic as it is written. Flags that a pragma cannot wholly undo are refused. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "-Ofast, -ffast-math, -ffinite-math-only and /fp:fast give wrong results: add -fno-fast-math for this file"
#endif

#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ == -1)
#if defined(__clang__) || defined(__cplusplus)
#error "The x87 unit's extra precision gives wrong results: add -msse2 -mfpmath=sse"
#elif !defined(__STRICT_ANSI__)
#pragma GCC optimize("excess-precision=standard")
#endif
#endif

#if defined(__clang__)
#if __clang_major__ >= 13
#pragma clang diagnostic ignored "-Wignored-pragmas" /* Some processors have only the second of these. */
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
#endif
#elif defined(__GNUC__)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-associative-math", "no-reciprocal-math", "signed-zeros")
#pragma GCC optimize("no-single-precision-constant", "no-strict-aliasing")
#if defined(__thumb__) && !defined(__thumb2__)
/* At -Os for Cortex-M0, GCC 12 may pop a spill slot into a register that it has told the caller is left alone. */
#pragma GCC optimize("no-ipa-ra")
#endif
#endif

/* Temporaries of different types take turns in the workspace, and Clang has no pragma for -fno-strict-aliasing. */
#if defined(__clang__)
#define GK_ANY(type) typedef type __attribute__((may_alias)) gk_any_##type
#else
#define GK_ANY(type) typedef type gk_any_##type
#endif
GK_ANY(int8_t); GK_ANY(int16_t); GK_ANY(int32_t); GK_ANY(int64_t); GK_ANY(float);
GK_ANY(uint8_t); GK_ANY(uint16_t); GK_ANY(uint32_t); GK_ANY(uint64_t); GK_ANY(double);
