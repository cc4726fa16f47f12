/* Vectors of GK_VECTOR_BYTES, as macros: a function could not pass one that is wider than the processor's.
   The first argument of each is f32 or f64; or, beside vectors of 64 bytes, half_f32 or half_f64. */
#define GK_LANES(t) ((int)(sizeof(gk_vector_##t) / sizeof(gk_##t)))

#if defined(__GNUC__) && !defined(GK_NO_VECTORS)
#define GK_VECTORS 1
#define GK_DECLARE(t, element, bytes) typedef element gk_##t, gk_vector_##t __attribute__((vector_size(bytes))); \
    typedef element gk_loose_##t __attribute__((vector_size(bytes), aligned(4), may_alias))
#define GK_ZERO {0}
#define GK_LOAD(t, v, p) ((v) = *(const gk_loose_##t *)(p))
#define GK_STORE(t, p, v) (*(gk_loose_##t *)(p) = v)
#define GK_ADD_FROM(t, v, p) (v += *(const gk_loose_##t *)(p))
#define GK_SPREAD(t, v, x) do { const gk_vector_##t gk_zero = {0}; (v) = (x) - gk_zero; } while (0)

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
#if defined(__AVX512F__) && defined(__FMA__) && !(defined(__clang__) && __clang_major__ >= 18)
#define GK_FUSED_half_f32 __builtin_ia32_vfmaddps256
#define GK_FUSED_half_f64 __builtin_ia32_vfmaddpd256
#elif defined(__AVX512F__) && !defined(__FMA__)
#define GK_FUSED_half_f32(a, b, c) ((a) * (b) + (c))
#define GK_FUSED_half_f64 GK_FUSED_half_f32
#else
#define GK_FUSED_half_f32 GK_FUSED_f32
#define GK_FUSED_half_f64 GK_FUSED_f64
#endif
/* GCC would rather load a vector again for each use, which leaves a tile waiting on loads. */
#if !defined(__clang__) && (GK_VECTOR_BYTES == 64 ? defined(__AVX512F__) : defined(__AVX__) && GK_VECTOR_BYTES == 32)
#define GK_HOLD(v) __asm__("" : "+v"(v))
#else
#define GK_HOLD(v) (void)0
#endif
#define GK_MULTIPLY_ADD(t, sum, x, y) (sum = GK_FUSED_##t(x, y, sum))

#else
#define GK_VECTORS 0
#define GK_DECLARE(t, element, bytes) typedef element gk_##t; \
    typedef struct { element lane[bytes / sizeof(element)]; } gk_vector_##t
#define GK_ZERO {{0}}
#define GK_HOLD(v) (void)0
#define GK_EACH_LANE(t, statement) do { for (int l = 0; l < GK_LANES(t); l++) statement; } while (0)
#define GK_LOAD(t, v, p) GK_EACH_LANE(t, (v).lane[l] = (p)[l])
#define GK_STORE(t, p, v) GK_EACH_LANE(t, (p)[l] = (v).lane[l])
#define GK_ADD_FROM(t, v, p) GK_EACH_LANE(t, v.lane[l] += (p)[l])
#define GK_SPREAD(t, v, x) GK_EACH_LANE(t, v.lane[l] = (x))
#define GK_MULTIPLY_ADD(t, sum, x, y) GK_EACH_LANE(t, sum.lane[l] += x.lane[l] * y.lane[l])
#endif

/* GCC lets a tile's sums wander between registers, and spills some where all sixteen are needed. So each gets its own.
   A call would overwrite them, so this needs the promise that no flag adds any, as a sanitizer's does. */
#if defined(GK_UNINSTRUMENTED) && GK_VECTORS && GK_VECTOR_BYTES == 32 && GK_REGISTERS == 16 && defined(__x86_64__) && \
    defined(__FMA__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define GK_SUM(t, name, number) register gk_vector_##t name __asm__("ymm" #number) = GK_ZERO
#define GK_PACKED_f32 "ps"
#define GK_PACKED_f64 "pd"
#define GK_ADD_TERM(t, sum, a, b) \
    __asm__("vfmadd231" GK_PACKED_##t " {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(a), "x"(b))
#else
#define GK_SUM(t, name, number) gk_vector_##t name = GK_ZERO
#define GK_ADD_TERM GK_MULTIPLY_ADD
#endif

GK_DECLARE(f32, float, GK_VECTOR_BYTES);
GK_DECLARE(f64, double, GK_VECTOR_BYTES);
#if GK_VECTOR_BYTES == 64
GK_DECLARE(half_f32, float, 32);
GK_DECLARE(half_f64, double, 32);
#endif

#if GK_VECTORS && GK_VECTOR_BYTES >= 16 && (defined(__clang__) || __GNUC__ >= 12)
#define GK_SHUFFLES 1
/* The lanes of `a` and of `b` whose number has the bit `d` as `set`, taking turns in runs of `d`. */
#define GK_LANES_WITH(t, a, b, d, set) __builtin_shufflevector(a, b, GK_PICK_##t(0, GK_LANES(t), d % GK_LANES(t), set))
#define GK_PICK_1(l, n, d, set) ((l) & ~(d)) + (set) * (d) + ((l) & (d) ? (n) : 0)
#define GK_PICK_2(l, n, d, set) GK_PICK_1(l, n, d, set), GK_PICK_1(l + 1, n, d, set)
#define GK_PICK_4(l, n, d, set) GK_PICK_2(l, n, d, set), GK_PICK_2(l + 2, n, d, set)
#define GK_PICK_8(l, n, d, set) GK_PICK_4(l, n, d, set), GK_PICK_4(l + 4, n, d, set)
#if GK_VECTOR_BYTES == 64
#define GK_PICK_f32(l, n, d, set) GK_PICK_8(l, n, d, set), GK_PICK_8(l + 8, n, d, set)
#define GK_PICK_f64 GK_PICK_8
#define GK_PICK_half_f32 GK_PICK_8
#define GK_PICK_half_f64 GK_PICK_4
#elif GK_VECTOR_BYTES == 32
#define GK_PICK_f32 GK_PICK_8
#define GK_PICK_f64 GK_PICK_4
#else
#define GK_PICK_f32 GK_PICK_4
#define GK_PICK_f64 GK_PICK_2
#endif
#define GK_EACH_HALVING(t, step) \
    if (8 < GK_LANES(t)) { step(8); } if (4 < GK_LANES(t)) { step(4); } if (2 < GK_LANES(t)) { step(2); } step(1)
#else
#define GK_SHUFFLES 0
#endif
