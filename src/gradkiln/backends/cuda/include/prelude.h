/* NVRTC has no standard headers. Its math functions and memcpy are built in. */
#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#define INT32_MIN (-2147483647 - 1)
#define INT64_MIN (-9223372036854775807ll - 1)
#define NAN __int_as_float(0x7fc00000)
#define INFINITY __int_as_float(0x7f800000)
#define FP_FAST_FMA 1
#define FP_FAST_FMAF 1
/* In C++ an integer operand would make the call ambiguous. */
#define copysign(a, b) copysign((double)(a), (double)(b))
#define GK_KERNEL extern "C" __global__ __launch_bounds__(GK_THREADS)
#define GK_UNROLL _Pragma("unroll")
#endif

#define GK_IN_ORDER (void)0
#define GK_INDEPENDENT
#define GK_INLINE static __device__ __forceinline__
/* No pointer is restrict: a block may read what it wrote earlier, which the read-only cache would miss. */
#define GK_RESTRICT
#define GK_FUNCTION static __device__

/* Every function that uses it passes a barrier before it returns, so one array serves them all. */
static __shared__ double gk_shared[GK_SHARED_WORDS];

/* control[0] is minus the number of the earliest failure, and control[number] the offending value. */
GK_INLINE void gk_report(int64_t *control, int64_t number, int64_t value) {
  control[number] = value;
  atomicMax((unsigned long long *)control, (unsigned long long)-number);
}

/* A barrier. Another block may be reporting, so the threads vote: all of them leave, or none. */
GK_INLINE int gk_failed(int64_t *control) { return __syncthreads_or(*(volatile int64_t *)control != 0); }
