/* What a compiled program may ask of the process that runs it. */
typedef void gk_task(const void *frame, int64_t task, int thread);
typedef struct {
    void (*parallel)(gk_task *function, const void *frame, int64_t tasks, int threads);
    int (*poll)(void *error); /* Not zero if a signal handler has raised. */
    int64_t (*clock)(void);   /* In nanoseconds. */
    int (*host)(int number, void **arrays);
    void *error[3];
} gk_runtime;
