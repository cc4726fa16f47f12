/* What CUDA C provides, for the C compiler. Comes before the generated source, which is otherwise unchanged. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef struct { unsigned x; } dim3;
extern dim3 threadIdx, blockIdx, gridDim;
int __syncthreads_or(int vote);

#define __syncthreads() ((void)__syncthreads_or(0))
#define __device__
#define __forceinline__ inline
#define __shared__
#define GK_KERNEL static
#define GK_UNROLL

static inline void atomicMax(unsigned long long *place, unsigned long long value) {
  if (value > *place) *place = value;
}
