/* What a compiled program may ask of the process that runs it. */
typedef void gk_task(const void *frame, int64_t task, int thread, int is_first); /* The thread's first of this job. */
enum { gk_only_poll = -1 }; /* In the place of a task: the caller has waited long, and should look for Ctrl-C. */

/* What adaptive_threading.h remembers of one program, in nanoseconds. It starts as zeros. */
typedef struct {
    int64_t warming, counted, calls; /* Of the current window. */
    int64_t usual, other;            /* One call, in the chosen way and when the other way was last timed. */
    int64_t until_trial, patience, is_trial;
} gk_timings;

typedef struct gk_runtime {
    void (*parallel)(gk_task *function, const void *frame, int64_t tasks, int threads);
    void (*adapt)(struct gk_runtime *runtime, int64_t nanoseconds); /* Told what a call took; may change `parallel`. */
    int (*poll)(void *error);                                      /* Not zero if a signal handler has raised. */
    int64_t (*clock)(void);                                        /* In nanoseconds. */
    int (*host)(int number, void **arrays);
    int threads; /* The most that the program has memory for. */
    void *error[3];
    gk_timings timings;
} gk_runtime;
