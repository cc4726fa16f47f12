/* The thread pool, and the process's other services to compiled programs. Built once, and shared by all of them.

   Each thread owns a range of a job's tasks, so that it meets the same data every time. One that runs out takes
   from the others, so a thread that is asleep or descheduled delays nobody. */
#if defined(_WIN32)
#include <windows.h>
#define GK_EXPORT __declspec(dllexport)
static SRWLOCK mutex = SRWLOCK_INIT;
static CONDITION_VARIABLE wake = CONDITION_VARIABLE_INIT;
#define GK_LOCK() AcquireSRWLockExclusive(&mutex)
#define GK_UNLOCK() ReleaseSRWLockExclusive(&mutex)
#define GK_SLEEP() SleepConditionVariableSRW(&wake, &mutex, INFINITE, 0)
#define GK_WAKE() WakeAllConditionVariable(&wake)
#define GK_YIELD() SwitchToThread()
#define GK_THREAD DWORD WINAPI
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
#define GK_EXPORT
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
#define GK_LOCK() pthread_mutex_lock(&mutex)
#define GK_UNLOCK() pthread_mutex_unlock(&mutex)
#define GK_SLEEP() pthread_cond_wait(&wake, &mutex)
#define GK_WAKE() pthread_cond_broadcast(&wake)
#define GK_YIELD() sched_yield()
#define GK_THREAD void *
#endif

#if defined(__x86_64__) || defined(__i386__)
#define GK_PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define GK_PAUSE() __asm__ volatile("yield")
#else
#define GK_PAUSE()
#endif

#define GK_GET(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define GK_PUT(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define GK_OWN_LINE __attribute__((aligned(128)))

enum { most_threads = 256, task_bits = 16, spin_nanoseconds = 200000, spins_between_polls = 1 << 20 };

typedef struct {
    uint64_t number; /* Odd while the other fields are being written. */
    gk_task *function;
    const void *frame;
    int64_t tasks, threads;
    int is_first; /* In a thread's own copy: it has run none of the tasks yet. */
} job;

static GK_OWN_LINE job current;
static struct { GK_OWN_LINE uint64_t word; } claims[most_threads]; /* A job's number, and how many tasks are taken. */
static struct { GK_OWN_LINE int64_t count; } finished;
static struct { GK_OWN_LINE int busy, workers, sleepers; int64_t expected; } pool;

GK_EXPORT int64_t gk_clock(void) {
#if defined(_WIN32)
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (int64_t)((double)count.QuadPart * 1e9 / (double)frequency.QuadPart);
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
#endif
}

/* Runs what is left of one thread's range, and says how many tasks that was. */
static int64_t drain(job *work, int owner, int thread) {
    int64_t first = work->tasks * owner / work->threads, end = work->tasks * (owner + 1) / work->threads, done = 0;
    for (;;) {
        uint64_t seen = GK_GET(claims[owner].word), start = work->number << task_bits;
        uint64_t next = seen < start ? start : seen; /* A later job's word looks like a range that is used up. */
        if (next - start >= (uint64_t)(end - first)) return done;
        if (__atomic_compare_exchange_n(&claims[owner].word, &seen, next + 1, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
            work->function(work->frame, first + (int64_t)(next - start), thread, work->is_first);
            work->is_first = 0;
            done++;
        }
    }
}

static void await_job(uint64_t last) {
    int64_t deadline = 0;
    for (int spins = 1; GK_GET(current.number) == last; spins++) {
        GK_PAUSE();
        if (spins % 256) continue;
        GK_YIELD(); /* The thread with the work may be waiting for this very core. */
        if (!deadline) deadline = gk_clock() + spin_nanoseconds;
        if (gk_clock() < deadline) continue;
        GK_LOCK();
        __atomic_add_fetch(&pool.sleepers, 1, __ATOMIC_SEQ_CST);
        while (__atomic_load_n(&current.number, __ATOMIC_SEQ_CST) == last) GK_SLEEP();
        __atomic_sub_fetch(&pool.sleepers, 1, __ATOMIC_SEQ_CST);
        GK_UNLOCK();
    }
}

static GK_THREAD worker(void *argument) {
    int thread = (int)(intptr_t)argument;
    for (uint64_t last = 0;;) {
        await_job(last);
        job work;
        work.number = GK_GET(current.number);
        work.function = GK_GET(current.function);
        work.frame = GK_GET(current.frame);
        work.tasks = GK_GET(current.tasks);
        work.threads = GK_GET(current.threads);
        if (work.number % 2 || work.number != GK_GET(current.number)) continue;
        last = work.number;
        work.is_first = 1;
        for (int step = 0; thread < work.threads && step < work.threads; step++) {
            const int owner = (int)((thread + step) % work.threads);
            if (owner == 0 && work.tasks == work.threads) continue; /* The caller has surely begun its only task. */
            const int64_t done = drain(&work, owner, thread);
            if (done) __atomic_add_fetch(&finished.count, done, __ATOMIC_RELEASE);
        }
        /* Others have read this line. Taking it back now spares the next job that wait. */
        __atomic_fetch_add(&claims[thread].word, 0, __ATOMIC_RELAXED);
    }
    return 0;
}

#if defined(_WIN32)
static int start_worker(int thread) { return CreateThread(0, 0, worker, (void *)(intptr_t)thread, 0, 0) != 0; }
#else
/* The child of a fork has none of the workers, and starts its own. */
static void forget_workers(void) {
    pthread_mutex_init(&mutex, 0);
    pthread_cond_init(&wake, 0);
    pool.busy = pool.workers = pool.sleepers = 0;
    pool.expected = finished.count = 0;
    current.threads = 0;
    current.number += current.number % 2;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }

static int start_worker(int thread) {
    pthread_t handle;
    return pthread_create(&handle, 0, worker, (void *)(intptr_t)thread) == 0 && pthread_detach(handle) == 0;
}
#endif

GK_EXPORT int gk_threads = 1; /* Set from Python. */

GK_EXPORT void gk_serial(gk_task *function, const void *frame, int64_t tasks, int threads) {
    (void)threads;
    for (int64_t task = 0; task < tasks; task++) function(frame, task, 0, task == 0);
}

GK_EXPORT void gk_parallel(gk_task *function, const void *frame, int64_t tasks, int threads) {
    /* While another Python thread has the pool, this one does its own work. */
    if (GK_GET(gk_threads) == 1 || __atomic_exchange_n(&pool.busy, 1, __ATOMIC_ACQUIRE)) {
        gk_serial(function, frame, tasks, 1);
        return;
    }
    const int wanted = GK_GET(gk_threads);
    if (threads > wanted) threads = wanted;
    if (threads > tasks) threads = (int)tasks;
    while (pool.workers + 1 < threads && start_worker(pool.workers + 1)) pool.workers++;
    job work = {current.number + 2, function, frame, tasks, threads, 1};
    GK_PUT(current.number, work.number - 1);
    GK_PUT(current.function, function);
    GK_PUT(current.frame, frame);
    GK_PUT(current.tasks, tasks);
    GK_PUT(current.threads, work.threads);
    __atomic_store_n(&current.number, work.number, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&pool.sleepers, __ATOMIC_SEQ_CST)) {
        GK_LOCK();
        GK_WAKE();
        GK_UNLOCK();
    }
    pool.expected += tasks;
    for (int owner = 0; owner < threads && GK_GET(finished.count) != pool.expected; owner++) {
        pool.expected -= drain(&work, owner, 0);
    }
    for (unsigned spins = 1; GK_GET(finished.count) != pool.expected; spins++) {
        GK_PAUSE();
        if (spins % 4096 == 0) GK_YIELD();
        if (spins % spins_between_polls == 0) function(frame, gk_only_poll, 0, 0);
    }
    GK_PUT(pool.busy, 0);
}

/* Filled in from Python, so that this file needs none of its headers. */
GK_EXPORT struct {
    int (*enter)(void);
    void (*leave)(int);
    int (*check_signals)(void);
    void (*fetch)(void **, void **, void **);
    void (*normalize)(void **, void **, void **);
} gk_python;

GK_EXPORT int gk_poll(void *place) {
    void **error = (void **)place;
    int state = gk_python.enter(), raised = gk_python.check_signals();
    if (raised) {
        gk_python.fetch(error, error + 1, error + 2);
        gk_python.normalize(error, error + 1, error + 2);
    }
    gk_python.leave(state);
    return raised;
}
