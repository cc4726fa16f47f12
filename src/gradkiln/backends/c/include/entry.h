/* How Python calls the program GK_PROGRAM: through ctypes, or at a tenth of the cost as a built-in function. */
#if defined(_WIN32)
#define GK_EXPORT __declspec(dllexport)
#else
#define GK_EXPORT
#endif

GK_EXPORT int gk_run(void *const *table) { return GK_PROGRAM(table); }

/* PyLong_AsVoidPtr and PyLong_FromLong, filled in from Python so that none of its headers is needed. */
GK_EXPORT struct {
    void *(*address)(void *);
    void *(*integer)(long);
} gk_python;

GK_EXPORT void *gk_builtin(void *table, void *unused) {
    (void)unused;
    return gk_python.integer(GK_PROGRAM((void *const *)gk_python.address(table)));
}
