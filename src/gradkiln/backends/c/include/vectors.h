/* Vectors of GK_VECTOR_BYTES, as macros: a function could not pass one that is wider than the processor's.
   The first argument of each is f32 or f64. */
#define GK_LANES(t) (GK_VECTOR_BYTES / (int)sizeof(gk_##t))
typedef float gk_f32;
typedef double gk_f64;

#if defined(__GNUC__) && !defined(GK_NO_VECTORS)
#define GK_VECTORS 1
typedef float gk_vector_f32 __attribute__((vector_size(GK_VECTOR_BYTES)));
typedef double gk_vector_f64 __attribute__((vector_size(GK_VECTOR_BYTES)));
typedef float gk_loose_f32 __attribute__((vector_size(GK_VECTOR_BYTES), aligned(4), may_alias));
typedef double gk_loose_f64 __attribute__((vector_size(GK_VECTOR_BYTES), aligned(4), may_alias));
#define GK_ZERO {0}
#define GK_LOAD(t, v, p) (v = *(const gk_loose_##t *)(p))
#define GK_STORE(t, p, v) (*(gk_loose_##t *)(p) = v)
#define GK_ADD_FROM(t, v, p) (v += *(const gk_loose_##t *)(p))
#define GK_SPLAT(t, x) ((x) - (gk_vector_##t){0})

#if defined(__clang__) && __clang_major__ >= 18 && (defined(__FMA__) || defined(__aarch64__))
#define GK_FUSED_f32 __builtin_elementwise_fma
#define GK_FUSED_f64 __builtin_elementwise_fma
#elif defined(__AVX512F__) && GK_VECTOR_BYTES == 64
#define GK_FUSED_f32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#define GK_FUSED_f64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#elif defined(__FMA__) && GK_VECTOR_BYTES == 32
#define GK_FUSED_f32 __builtin_ia32_vfmaddps256
#define GK_FUSED_f64 __builtin_ia32_vfmaddpd256
#elif defined(__FMA__) && GK_VECTOR_BYTES == 16
#define GK_FUSED_f32 __builtin_ia32_vfmaddps
#define GK_FUSED_f64 __builtin_ia32_vfmaddpd
#elif defined(__aarch64__) && GK_VECTOR_BYTES == 16
#include <arm_neon.h>
#define GK_FUSED_f32(a, b, c) (gk_vector_f32) vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b))
#define GK_FUSED_f64(a, b, c) (gk_vector_f64) vfmaq_f64((float64x2_t)(c), (float64x2_t)(a), (float64x2_t)(b))
#else
#define GK_FUSED_f32(a, b, c) ((a) * (b) + (c))
#define GK_FUSED_f64 GK_FUSED_f32
#endif
/* GCC would rather load a vector again for each use, which leaves a tile waiting on loads. */
#if !defined(__clang__) && (GK_VECTOR_BYTES == 64 ? defined(__AVX512F__) : defined(__AVX__) && GK_VECTOR_BYTES == 32)
#define GK_HOLD(v) __asm__("" : "+v"(v))
#else
#define GK_HOLD(v) (void)0
#endif
#define GK_MULTIPLY_ADD(t, sum, x, v) (sum = GK_FUSED_##t(GK_SPLAT(t, x), v, sum))

#else
#define GK_VECTORS 0
typedef struct { float lane[GK_VECTOR_BYTES / 4]; } gk_vector_f32;
typedef struct { double lane[GK_VECTOR_BYTES / 8]; } gk_vector_f64;
#define GK_ZERO {{0}}
#define GK_HOLD(v) (void)0
#define GK_EACH_LANE(t, statement) do { for (int l = 0; l < GK_LANES(t); l++) statement; } while (0)
#define GK_LOAD(t, v, p) GK_EACH_LANE(t, v.lane[l] = (p)[l])
#define GK_STORE(t, p, v) GK_EACH_LANE(t, (p)[l] = v.lane[l])
#define GK_ADD_FROM(t, v, p) GK_EACH_LANE(t, v.lane[l] += (p)[l])
#define GK_MULTIPLY_ADD(t, sum, x, v) GK_EACH_LANE(t, sum.lane[l] += (x) * v.lane[l])
#endif

#if GK_VECTORS && (defined(__clang__) || __GNUC__ >= 12)
#define GK_SHUFFLES 1
#else
#define GK_SHUFFLES 0
#endif
