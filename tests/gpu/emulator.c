/* Blocks run one after another, and a block's threads are coroutines that run from barrier to barrier.
   One thread thus gets as far ahead of the others as the barriers allow, so a missing one changes results. */
#undef _FORTIFY_SOURCE /* It refuses a longjmp to another stack. */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 17 };
typedef void (*kernel_function)(const int64_t *arguments);

struct { unsigned x; } threadIdx, blockIdx, gridDim;

static jmp_buf scheduler, threads[MOST_THREADS];
static const void *waiting_at[MOST_THREADS]; /* The barrier, or null once the thread has returned. */
static unsigned started;
static int votes, outcome;
static kernel_function kernel;
static const int64_t *arguments;

static void pause_at(const void *barrier) {
  waiting_at[threadIdx.x] = barrier;
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

int __syncthreads_or(int vote) {
  votes |= vote != 0;
  pause_at(__builtin_return_address(0));
  return outcome;
}

static void thread_main(void) {
  for (;;) {
    pause_at(NULL);
    kernel(arguments);
  }
}

/* Contexts only start the threads: switching with them takes a system call. */
static void start_thread(void) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  threadIdx.x = started++;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}

/* Returns 1 if the threads of a block did not all meet at the same barriers. */
int launch(kernel_function function, const int64_t *values, unsigned blocks, unsigned count, int backwards,
           void *shared, size_t shared_bytes) {
  while (started < count) start_thread();
  kernel = function, arguments = values, gridDim.x = blocks;
  for (unsigned block = 0; block < blocks; block++) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    memset(shared, 0xff, shared_bytes);
    do {
      votes = 0;
      for (unsigned thread = 0; thread < count; thread++) resume(backwards ? count - 1 - thread : thread);
      outcome = votes;
      for (unsigned thread = 1; thread < count; thread++)
        if (waiting_at[thread] != waiting_at[0]) return started = 0, 1;
    } while (waiting_at[0]);
  }
  return 0;
}
