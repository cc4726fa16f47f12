/* With AVX-512, GCC 12 gets some of the shuffles wrong that it makes of eight doubles. */
#if defined(__AVX512F__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 8
#pragma GCC target("prefer-vector-width=256")
#endif
