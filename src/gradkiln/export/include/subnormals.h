/* Linking a program with -Ofast makes the processor take subnormal numbers for zero, however this file was built.
   Each call turns that off while it computes. */
#if defined(__GNUC__) && !defined(GK_ALLOW_FLUSH_TO_ZERO) && !defined(GK_INTEGERS_ONLY)
#if (defined(__x86_64__) || defined(__i386__)) && defined(__SSE__)
typedef uint32_t gk_mode;
#define GK_FLUSHES 0x8040u /* MXCSR's flush-to-zero and denormals-are-zero. */
#define GK_GET_MODE(mode) __asm__ __volatile__("stmxcsr %0" : "=m"(mode))
#define GK_SET_MODE(mode) __asm__ __volatile__("ldmxcsr %0" : : "m"(mode) : "memory")
#elif defined(__aarch64__)
typedef uint64_t gk_mode;
#define GK_FLUSHES 0x1000000u
#define GK_GET_MODE(mode) __asm__ __volatile__("mrs %0, fpcr" : "=r"(mode))
#define GK_SET_MODE(mode) __asm__ __volatile__("msr fpcr, %0" : : "r"(mode) : "memory")
#elif defined(__arm__) && defined(__ARM_FP) && !defined(__SOFTFP__)
typedef uint32_t gk_mode;
#define GK_FLUSHES 0x1000000u
#define GK_GET_MODE(mode) __asm__ __volatile__("vmrs %0, fpscr" : "=r"(mode))
#define GK_SET_MODE(mode) __asm__ __volatile__("vmsr fpscr, %0" : : "r"(mode) : "memory")
#endif
#endif

#ifdef GK_FLUSHES
static gk_mode gk_keep_subnormals(void) {
  gk_mode mode;
  GK_GET_MODE(mode);
  const gk_mode exact = mode & ~(gk_mode)GK_FLUSHES;
  if (exact != mode) GK_SET_MODE(exact);
  return mode;
}

static void gk_restore_mode(gk_mode mode) {
  if (mode & GK_FLUSHES) GK_SET_MODE(mode);
}
#else
typedef int gk_mode;
#define gk_keep_subnormals() 0
#define gk_restore_mode(mode) (void)(mode)
#endif
