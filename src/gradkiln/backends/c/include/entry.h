/* How Python calls the program GK_PROGRAM: as a built-in function, which costs a tenth of a call through ctypes. */
#if defined(_WIN32)
#define GK_EXPORT __declspec(dllexport)
#else
#define GK_EXPORT
#endif

/* For callers without Python, such as a profiler. */
GK_EXPORT int gk_run(void *const *table) { return GK_PROGRAM(table); }

/* The interpreter's functions, filled in from Python so that none of its headers is needed. */
GK_EXPORT struct {
    void *(*address)(void *);
    void *(*integer)(long);
    void *(*unlock)(void);
    void (*lock)(void *);
} gk_python;

/* What follows the object header in a NumPy array. NumPy's binary interface fixes it. */
typedef struct {
    void *data;
    int rank;
    void *shape, *strides, *base, *type;
    int flags;
} gk_array;

typedef struct {
    intptr_t table, header_bytes, unlocks, refusal, slots[];
} gk_caller;

GK_EXPORT void *gk_builtin(void *self, char *const *arrays, intptr_t count) {
    enum { contiguous_and_aligned = 0x101 };
    const gk_caller *caller = (const gk_caller *)gk_python.address(self);
    void **table = (void **)caller->table;
    for (intptr_t i = 0; i < count; i++) {
        const gk_array *array = (const gk_array *)(arrays[i] + caller->header_bytes);
        if (~array->flags & contiguous_and_aligned) return gk_python.integer((long)caller->refusal);
        table[caller->slots[i]] = array->data;
    }
    void *thread = caller->unlocks ? gk_python.unlock() : 0;
    const int status = GK_PROGRAM(table);
    if (thread) gk_python.lock(thread);
    return gk_python.integer(status);
}
