/* Prints one core's peak float32 FLOP/s: the best of many short runs of independent multiply-adds. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
enum { ITERATIONS = 4000000, RUNS = 40 };

typedef float vector __attribute__((vector_size(4 * LANES)));

/* Volatile, so that the compiler can neither fold the loop nor drop it. */
static volatile float factor = 0.999f, offset = 0.001f, sink;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    double best = 0;
    for (int run = 0; run < RUNS; run++) {
        double start = now();
        vector zero = {0}, scale = zero + factor, shift = zero + offset, chains[CHAINS];
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] = zero + factor * chain;
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
#pragma GCC unroll 24
            for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * scale + shift;
        }
        for (int chain = 1; chain < CHAINS; chain++) chains[0] += chains[chain];
        for (int lane = 0; lane < LANES; lane++) sink = chains[0][lane];
        double rate = 2.0 * LANES * CHAINS * ITERATIONS / (now() - start);
        if (rate > best) best = rate;
    }
    printf("%.0f\n", best);
    return 0;
}
