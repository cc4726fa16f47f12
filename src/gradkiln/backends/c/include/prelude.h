#include <math.h>
#include <stdint.h>
#include <string.h>

/* Arithmetic is as written: a multiply and an add fuse only where a helper says so. GCC ignores the standard pragma. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#define GK_INDEPENDENT
#define GK_UNROLL
#define GK_ROLLED _Pragma("nounroll")
#elif defined(__GNUC__)
#ifndef GK_FLAGS_GIVEN
#pragma GCC optimize("fp-contract=off", "no-trapping-math", "no-thread-jumps", "no-tree-pre", "no-tree-sink", "tree-vectorize")
#endif
#define GK_INDEPENDENT _Pragma("GCC ivdep")
#define GK_UNROLL _Pragma("GCC unroll 16")
#define GK_ROLLED _Pragma("GCC unroll 1")
#else
#if defined(_MSC_VER)
#pragma fp_contract(off)
#else
#pragma STDC FP_CONTRACT OFF
#endif
#define GK_INDEPENDENT
#define GK_UNROLL
#define GK_ROLLED
#endif

/* A loop whose square roots may set errno does not vectorise, and no pragma stands in for -fno-math-errno. */
#if defined(__GNUC__) && !defined(GK_FLAGS_GIVEN) && !defined(__cplusplus) && !defined(_WIN32)
float(sqrtf)(float) __attribute__((const));
double(sqrt)(double) __attribute__((const));
#endif

#if defined(__GNUC__)
#define GK_INLINE static inline __attribute__((always_inline, unused))
#define GK_FUNCTION static __attribute__((noinline))
#define GK_RESTRICT __restrict
#define GK_PREFETCH(address) __builtin_prefetch(address, 0, 3)
#define GK_PREFETCH_FAR(address) __builtin_prefetch(address, 0, 2) /* Not into the first-level cache. */
#define GK_IN_ORDER __asm__ __volatile__("" :) /* Keeps the loops around it from being vectorised. */
#else
#define GK_INLINE static inline
#define GK_FUNCTION static
#define GK_RESTRICT
#define GK_PREFETCH(address) (void)(address)
#define GK_PREFETCH_FAR GK_PREFETCH
#define GK_IN_ORDER (void)0
#endif
