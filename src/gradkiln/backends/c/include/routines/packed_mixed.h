/* A convolution of floats with int8 weights, which are widened in registers. The weights lie in blocks of 16 filters,
   of which the last may be narrower. A block has four terms of each filter, then the next four of each, and so on. */
#if defined(GK_NO_VECTORS) || defined(__CUDACC_RTC__) || !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#elif !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#elif defined(__AVX512F__)
#define GK_MIXED_LANES 16
#elif defined(__AVX2__)
#define GK_MIXED_LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define GK_MIXED_LANES 4
#endif

#if defined(GK_MIXED_LANES)
#define GK_MIXED_ROWS 10
#define GK_MIXED_TERMS 256
typedef int32_t gk_mixed_words __attribute__((vector_size(4 * GK_MIXED_LANES)));
typedef uint32_t gk_mixed_bits __attribute__((vector_size(4 * GK_MIXED_LANES)));
typedef float gk_mixed_floats __attribute__((vector_size(4 * GK_MIXED_LANES)));

GK_INLINE gk_mixed_floats gk_mixed_term(gk_mixed_floats total, float term, gk_mixed_floats weights) {
  const gk_mixed_floats nothing = {0}, x = term - nothing;
#if defined(__FMA__)
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(x), "x"(weights));
  return total;
#else
  return total + x * weights;
#endif
}

/* `rows` is a constant. A single row has a sum for each of the four terms, so that no addition waits for the last.
   A vector may reach past the block's last filter. Nothing uses those lanes, and the weights end in spare bytes. */
GK_INLINE void gk_mixed_rows(const float *patch, const int8_t *w, size_t step, int32_t quads, float *sums, int rows) {
#define GK_MIXED_ALL(action, t) action(0, t) action(1, t) action(2, t) action(3, t) action(4, t) action(5, t) \
  action(6, t) action(7, t) action(8, t) action(9, t)
#define GK_MIXED_START(r, t) gk_mixed_floats total##r = {0};
#define GK_MIXED_ADD(r, t) if (rows == 1 ? r == t : r < rows) \
  total##r = gk_mixed_term(total##r, patch[(rows == 1 ? 0 : r * GK_MIXED_TERMS) + t], weights);
#define GK_MIXED_TERM(t) \
  weights = __builtin_convertvector((gk_mixed_words)(words << (24 - 8 * t)) >> 24, gk_mixed_floats); \
  GK_MIXED_ALL(GK_MIXED_ADD, t)
#define GK_MIXED_STORE(r, t) if (r < rows) { \
    const gk_mixed_floats total = total##r; \
    memcpy(sums + r * GK_MIXED_LANES, &total, sizeof total); \
  }
  GK_MIXED_ALL(GK_MIXED_START, 0)
  for (int32_t quad = 0; quad < quads; quad++, w += step, patch += 4) {
    gk_mixed_bits words;
    gk_mixed_floats weights;
    memcpy(&words, w, sizeof words);
    GK_MIXED_TERM(0) GK_MIXED_TERM(1) GK_MIXED_TERM(2) GK_MIXED_TERM(3)
  }
  if (rows == 1) total0 = (total0 + total1) + (total2 + total3);
  GK_MIXED_ALL(GK_MIXED_STORE, 0)
}

/* A row's sums must not depend on how threads share the rows, so `is_alone` is a fact about the whole product. */
GK_FUNCTION void GK_NAME_tile(const float *patch, int32_t rows, int32_t is_alone, const int8_t *w, size_t step,
                              int32_t quads, float *sums) {
  if (is_alone) gk_mixed_rows(patch, w, step, quads, sums, 1);
  else if (rows <= 4) gk_mixed_rows(patch, w, step, quads, sums, 4);
  else gk_mixed_rows(patch, w, step, quads, sums, GK_MIXED_ROWS);
}
#else
#define GK_MIXED_LANES 1
#define GK_MIXED_ROWS 1
#define GK_MIXED_TERMS 64 /* The patch is on the stack. */

GK_INLINE void GK_NAME_tile(const float *patch, int32_t rows, int32_t is_alone, const int8_t *w, size_t step,
                            int32_t quads, float *sums) {
  float total = 0;
  (void)rows, (void)is_alone;
  for (int32_t quad = 0; quad < quads; quad++, w += step, patch += 4)
    total += patch[0] * (float)w[0] + patch[1] * (float)w[1] + patch[2] * (float)w[2] + patch[3] * (float)w[3];
  *sums = total;
}
#endif

GK_FUNCTION void GK_NAME(const float *x, const int8_t *weights, float *y, int32_t images, int32_t height, int32_t width,
                         int32_t channels, int32_t results_down, int32_t results_across, int32_t window_height,
                         int32_t window_width, int32_t step_down, int32_t step_across, int32_t dilation_down,
                         int32_t dilation_across, int32_t above, int32_t before, int32_t groups, int32_t filters,
                         int32_t is_alone) {
  const int32_t depth = channels / groups, terms = window_height * window_width * depth;
  const size_t positions = (size_t)(results_down * results_across), results = (size_t)images * positions;
  const size_t filter_bytes = (size_t)((terms + 3) / 4 * 4);
  float patch[GK_MIXED_ROWS * GK_MIXED_TERMS], sums[GK_MIXED_ROWS * GK_MIXED_LANES];
  if (!is_alone) memset(patch, 0, sizeof patch); /* A tile may compute rows that are not there. */

  for (int32_t group = 0; group < groups; group++, weights += (size_t)filters * filter_bytes)
    for (size_t result = 0; result < results; result += GK_MIXED_ROWS)
      for (int32_t first = 0; first < terms; first += GK_MIXED_TERMS) {
        const int32_t rows = results - result < GK_MIXED_ROWS ? (int32_t)(results - result) : GK_MIXED_ROWS;
        const int32_t end = gk_integer_least_i32(first + GK_MIXED_TERMS, terms);
        for (int32_t r = 0; r < rows; r++) {
          const float *image = x + (result + (size_t)r) / positions * (size_t)(height * width * channels);
          const int32_t position = (int32_t)((result + (size_t)r) % positions);
          const int32_t top = position / results_across * step_down - above;
          const int32_t left = position % results_across * step_across - before;
          float *place = patch + r * GK_MIXED_TERMS;
          int32_t term = first, within = term % depth, i = term / depth / window_width, j = term / depth % window_width;
          for (int32_t run; term < end; term += run, place += run, within = 0) {
            const int32_t down = top + i * dilation_down, across = left + j * dilation_across;
            run = gk_integer_least_i32(depth - within, end - term);
            if (down < 0 || down >= height || across < 0 || across >= width) memset(place, 0, 4 * (size_t)run);
            else memcpy(place, image + ((down * width + across) * channels + group * depth + within), 4 * (size_t)run);
            if (++j == window_width) i++, j = 0;
          }
          for (; term % 4; term++) *place++ = 0;
        }
        for (int32_t filter = 0; filter < filters; filter += GK_MIXED_LANES) {
          const int32_t block = filter & -16, count = gk_integer_least_i32(filters - filter, GK_MIXED_LANES);
          const size_t step = 4 * (size_t)gk_integer_least_i32(16, filters - block);
          const int8_t *w = weights + (size_t)block * filter_bytes + 4 * (filter - block) + (size_t)(first / 4) * step;
          GK_NAME_tile(patch, rows, is_alone, w, step, (end - first + 3) / 4, sums);
          for (int32_t r = 0; r < rows; r++) {
            float *GK_RESTRICT row = y + (result + (size_t)r) * (size_t)(groups * filters) + (group * filters + filter);
            const float *own = sums + r * GK_MIXED_LANES;
            if (count < GK_MIXED_LANES) for (int32_t c = 0; c < count; c++) row[c] = first ? row[c] + own[c] : own[c];
            else if (first) for (int32_t c = 0; c < GK_MIXED_LANES; c++) row[c] += own[c];
            else for (int32_t c = 0; c < GK_MIXED_LANES; c++) row[c] = own[c];
          }
        }
      }
}
