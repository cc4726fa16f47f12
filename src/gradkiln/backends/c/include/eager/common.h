/* What the kernels of eager layers share. They take their sizes at run time, so one library serves every shape.
   The loader defines `real`, and puts f32 or f64 for each TYPE. */
typedef gk_vector_TYPE vector;
typedef gk_loose_TYPE loose;
typedef real narrow __attribute__((vector_size(16)));
typedef intptr_t whole;

enum { lanes = sizeof(vector) / sizeof(real), narrow_lanes = sizeof(narrow) / sizeof(real), block_terms = 1024 };

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

/* A kernel computes one item. Its frame is a struct of pointers and `whole`s, which Python fills in order. */
#define KERNEL(name, frame) EXPORT void name(const frame *f, whole item, int thread)

typedef struct {
    void (*kernel)(const void *frame, whole item, int thread);
    whole items, tasks, frame[];
} job;

EXPORT void run_task(const job *work, int64_t task, int thread, int is_first) {
    if (task < 0) return; /* Not work, but a chance to look for Ctrl-C, which can wait for the end of a layer. */
    const whole end = work->items * (task + 1) / work->tasks;
    for (whole item = work->items * task / work->tasks; item < end; item++) work->kernel(work->frame, item, thread);
}

GK_INLINE whole least(whole a, whole b) { return a < b ? a : b; }

GK_INLINE real add_lanes(vector sums) {
    const union { vector all; narrow parts[lanes / narrow_lanes]; } split = {sums};
    narrow part = split.parts[0];
#if GK_VECTOR_BYTES >= 32
    part += split.parts[1];
#endif
#if GK_VECTOR_BYTES == 64
    part += split.parts[2] + split.parts[3];
#endif
    real total = part[0];
    GK_UNROLL for (int i = 1; i < narrow_lanes; i++) total += part[i];
    return total;
}

/* Adds TERM(i) for each i below `count` to the double `total`, in blocks. TERM reads arrays through `at`. */
#define ADD_UP(total, count, TERM) do { \
    whole i = 0; \
    while (i + lanes <= (count)) { \
        vector sums = {0}; \
        for (const whole end = least(count, i + block_terms); i + lanes <= end; i += lanes) sums += TERM(AS_VECTOR); \
        total += add_lanes(sums); \
    } \
    for (; i < (count); i++) total += TERM(AS_NUMBER); \
} while (0)
#define AS_VECTOR(array) (*(const loose *)((array) + i))
#define AS_NUMBER(array) (array)[i]
