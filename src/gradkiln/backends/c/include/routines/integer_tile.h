/* Unsigned bytes in a few rows of a patch, times the signed weights of a few channels.

   The weights lie in blocks of 16 channels, of which the last may be narrower. A block has four terms of each channel,
   then the next four of each, and so on. That one layout suits every processor below. */
#define GK_BLOCK_CHANNELS 16

#if defined(GK_NO_VECTORS)
#elif defined(__GNUC__) && defined(__x86_64__) && defined(__SSE2__)
#if defined(__AVX512BW__)
#define GK_TILE_LANES 16
#define GK_TILE_VECTORS 4
#elif defined(__AVX2__)
#define GK_TILE_LANES 8
#define GK_TILE_VECTORS 2
#else
#define GK_TILE_LANES 4
#define GK_TILE_VECTORS 2
#endif
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define GK_TILE_DOT "vpdpbusd %2, %1, %0"
#elif !defined(__AVX512BW__) && defined(__AVXVNNI__)
#define GK_TILE_DOT "%{vex%} vpdpbusd %2, %1, %0"
#else
#define GK_TILE_HALVES
#endif
#elif defined(__GNUC__) && defined(__aarch64__) && defined(__ARM_NEON) && !defined(__ARM_BIG_ENDIAN)
#define GK_TILE_LANES 4
#define GK_TILE_VECTORS 4
#define GK_TILE_SIGNED
#endif

#if defined(GK_TILE_LANES)
#if defined(GK_TILE_DOT)
#define GK_TILE_ROWS 6
#else
#define GK_TILE_ROWS 4
#endif
#define GK_TILE_CHANNELS (GK_TILE_LANES * GK_TILE_VECTORS)
#define GK_TILE_TERMS 2048
#define GK_PANEL_BYTES (384 << 10) /* The weights that all rows meet before the next: they stay in the cache. */
typedef uint32_t gk_tile_words __attribute__((vector_size(4 * GK_TILE_LANES)));
#if defined(__AVX512BW__)
#define GK_TILE_REGISTER "v"
#else
#define GK_TILE_REGISTER "x"
#endif

#if defined(GK_TILE_HALVES)
/* The instruction that multiplies bytes saturates, unless the weights are narrow: no two neighbours of one sign add
   up to more than 128. Other weights are multiplied as halves, and after the patch come its even and its odd bytes. */
#define GK_TILE_PLANES 3
#define GK_TILE_PLANE (GK_TILE_ROWS * GK_TILE_TERMS / 4)
#if defined(__AVX__)
#define GK_TILE_PAIRS(instruction, result, x, w) \
  __asm__("v" instruction " %2, %1, %0" : "=" GK_TILE_REGISTER(result) : GK_TILE_REGISTER(x), GK_TILE_REGISTER(w))
#else
#define GK_TILE_PAIRS(instruction, result, x, w) __asm__(instruction " %2, %0" : "=x"(result) : "0"(x), "x"(w))
#endif
#if defined(__SSSE3__)
#define GK_TILE_NARROW
#endif

GK_INLINE gk_tile_words gk_tile_spread(const uint32_t *word) {
  gk_tile_words words = {0};
#if defined(__AVX__)
  __asm__("vbroadcastss %1, %0" : "=" GK_TILE_REGISTER(words) : "m"(*word)); /* On AMD, only this form is just a load. */
#else
  words += *word;
#endif
  return words;
}

GK_INLINE gk_tile_words gk_tile_dot(gk_tile_words sum, const uint32_t *x, gk_tile_words w, int is_narrow) {
  typedef int16_t halves __attribute__((vector_size(4 * GK_TILE_LANES)));
  typedef uint16_t unsigned_halves __attribute__((vector_size(4 * GK_TILE_LANES)));
  const gk_tile_words nothing = {0};
  gk_tile_words pairs;
  if (is_narrow) {
    GK_TILE_PAIRS("pmaddubsw", pairs, gk_tile_spread(x), w);
    GK_TILE_PAIRS("pmaddwd", pairs, pairs, nothing + 0x10001u);
  } else {
    GK_TILE_PAIRS("pmaddwd", pairs, gk_tile_spread(x + GK_TILE_PLANE), (halves)((unsigned_halves)w << 8) >> 8);
    sum += pairs;
    GK_TILE_PAIRS("pmaddwd", pairs, gk_tile_spread(x + 2 * GK_TILE_PLANE), (halves)w >> 8);
  }
  sum += pairs;
  __asm__("" : "+" GK_TILE_REGISTER(sum)); /* Or GCC gathers the products first, and runs out of registers. */
  return sum;
}
#else
/* To each word of `sum`, the four products of the bytes in that word of `x` and of `w`. */
GK_INLINE gk_tile_words gk_tile_dot(gk_tile_words sum, gk_tile_words x, gk_tile_words w) {
#if defined(GK_TILE_DOT)
  __asm__(GK_TILE_DOT : "+" GK_TILE_REGISTER(sum) : GK_TILE_REGISTER(x), GK_TILE_REGISTER(w));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
#else
  gk_tile_words low, high;
  __asm__("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b\n\t"
          "saddlp %0.4s, %0.8h\n\tsaddlp %1.4s, %1.8h\n\taddp %0.4s, %0.4s, %1.4s"
          : "=&w"(low), "=&w"(high) : "w"(x), "w"(w));
  sum += low;
#endif
  return sum;
}
#endif

#if defined(GK_TILE_HALVES)
#define GK_TILE_TERM(sum, word, w) sum = gk_tile_dot(sum, word, w, is_narrow)
#elif defined(GK_TILE_SIGNED)
/* Arm multiplies bytes of one signedness. The offsets make up for the 128 that is taken here. */
#define GK_TILE_TERM(sum, word, w) sum = gk_tile_dot(sum, (nothing + gk_integer_word(word)) ^ 0x80808080u, w)
#else
#define GK_TILE_TERM(sum, word, w) sum = gk_tile_dot(sum, nothing + gk_integer_word(word), w)
#endif

/* Each sum has a name of its own: at -O1 an array of them would stay in memory. The last three are constants.
   A vector may reach past the block's last channel. Nothing uses those lanes, and the weights end in spare bytes. */
GK_INLINE void gk_tile_vectors(const uint32_t *patch, const int8_t *w, size_t step, size_t next_block, int32_t quads,
                               uint32_t *sums, int is_first, int rows, int vectors, int is_narrow) {
#define GK_TILE_ROW(action, r) action(r, 0) action(r, 1) action(r, 2) action(r, 3)
#define GK_TILE_ALL(action) GK_TILE_ROW(action, 0) GK_TILE_ROW(action, 1) GK_TILE_ROW(action, 2) \
  GK_TILE_ROW(action, 3) GK_TILE_ROW(action, 4) GK_TILE_ROW(action, 5)
#define GK_TILE_COLUMN(r, v) gk_tile_words weights##v = nothing, offset##v = nothing;
#define GK_TILE_START(r, v) gk_tile_words total##r##v = nothing;
#define GK_TILE_LOAD(r, v) if (v < vectors) memcpy(&weights##v, w + v * apart, sizeof nothing);
#define GK_TILE_OFFSET(r, v) if (v < vectors) offset##v = gk_tile_dot(offset##v, nothing + 0x80808080u, weights##v);
#define GK_TILE_ADD(r, v) if (r < rows && v < vectors) GK_TILE_TERM(total##r##v, patch + r * (GK_TILE_TERMS / 4), weights##v);
#define GK_TILE_STORE(r, v) if (r < rows && v < vectors) { \
    uint32_t *place = sums + r * GK_TILE_CHANNELS + v * GK_TILE_LANES; \
    gk_tile_words total = nothing; \
    if (!is_first) memcpy(&total, place, sizeof total); \
    total += total##r##v - offset##v; \
    memcpy(place, &total, sizeof total); \
  }
  const gk_tile_words nothing = {0};
  const size_t apart = GK_TILE_LANES == GK_BLOCK_CHANNELS ? next_block : sizeof nothing;
  GK_TILE_ROW(GK_TILE_COLUMN, 0)
  GK_TILE_ALL(GK_TILE_START)
  (void)is_narrow;
  for (const uint32_t *const end = patch + quads; patch != end; w += step, patch++) {
    GK_TILE_ROW(GK_TILE_LOAD, 0)
#if defined(GK_TILE_SIGNED)
    GK_TILE_ROW(GK_TILE_OFFSET, 0)
#endif
    GK_TILE_ALL(GK_TILE_ADD)
  }
  GK_TILE_ALL(GK_TILE_STORE)
}
#else
#define GK_TILE_ROWS 2
#define GK_TILE_LANES GK_BLOCK_CHANNELS
#define GK_TILE_CHANNELS GK_BLOCK_CHANNELS
#define GK_TILE_TERMS 128 /* The patch is on the stack. */
#define GK_PANEL_BYTES (1 << 30)

/* One channel of one row. */
GK_INLINE uint32_t gk_tile_one(const uint32_t *patch, const int8_t *w, size_t step, int32_t quads, uint32_t sum) {
  const uint32_t *const end = patch + quads;
  do {
#if defined(GK_INTEGER_DSP)
    const uint32_t x = gk_integer_word(patch), weights = gk_integer_word(w);
    sum = gk_add_both_products(sum, gk_even_unsigned(x), gk_even_signed(weights));
    sum = gk_add_both_products(sum, gk_odd_unsigned(x), gk_odd_signed(weights));
#else
    const uint8_t *x = (const uint8_t *)patch;
    sum += (uint32_t)((int32_t)x[0] * w[0] + (int32_t)x[1] * w[1] + (int32_t)x[2] * w[2] + (int32_t)x[3] * w[3]);
#endif
    w += step;
  } while (++patch != end);
  return sum;
}

#if defined(GK_INTEGER_DSP)
/* Two channels of two rows. In C, compilers widen all four words first and run out of registers. */
GK_INLINE void gk_tile_four(const uint32_t *patch, const int8_t *w, size_t step, int32_t quads, uint32_t *sums) {
  uint32_t a = sums[0], b = sums[1], c = sums[GK_TILE_CHANNELS], d = sums[GK_TILE_CHANNELS + 1];
  const uint32_t *const end = patch + quads;
  do {
    uint32_t first = gk_integer_word(w), second = gk_integer_word(w + 4), first_even, second_even, x, x_even;
    w += step;
    __asm__("sxtb16 %[fe], %[f]\n\tsxtb16 %[f], %[f], ror #8\n\tsxtb16 %[se], %[s]\n\tsxtb16 %[s], %[s], ror #8\n\t"
            "ldr %[x], [%[p], %[row]]\n\tuxtb16 %[xe], %[x]\n\tuxtb16 %[x], %[x], ror #8\n\t"
            "smlad %[c], %[xe], %[fe], %[c]\n\tsmlad %[c], %[x], %[f], %[c]\n\t"
            "smlad %[d], %[xe], %[se], %[d]\n\tsmlad %[d], %[x], %[s], %[d]\n\t"
            "ldr %[x], [%[p]], #4\n\tuxtb16 %[xe], %[x]\n\tuxtb16 %[x], %[x], ror #8\n\t"
            "smlad %[a], %[xe], %[fe], %[a]\n\tsmlad %[a], %[x], %[f], %[a]\n\t"
            "smlad %[b], %[xe], %[se], %[b]\n\tsmlad %[b], %[x], %[s], %[b]"
            : [a] "+r"(a), [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [p] "+r"(patch), [f] "+r"(first), [s] "+r"(second),
              [fe] "=&r"(first_even), [se] "=&r"(second_even), [x] "=&r"(x), [xe] "=&r"(x_even)
            : [row] "i"(GK_TILE_TERMS)
            : "memory");
  } while (patch != end);
  sums[0] = a, sums[1] = b, sums[GK_TILE_CHANNELS] = c, sums[GK_TILE_CHANNELS + 1] = d;
}
#endif
#endif

#if !defined(GK_TILE_PLANES)
#define GK_TILE_PLANES 1
#endif

/* Make a patch that has just been filled ready for the tiles. */
GK_INLINE void gk_tile_prepare(uint32_t *patch, int32_t quads, int32_t is_narrow) {
  (void)patch, (void)quads, (void)is_narrow;
#if defined(GK_TILE_NARROW)
  if (is_narrow) return;
#endif
#if defined(GK_TILE_HALVES)
  for (int32_t r = 0; r < GK_TILE_ROWS; r++, patch += GK_TILE_TERMS / 4)
    for (int32_t quad = 0; quad < quads; quad++) {
      const uint32_t word = patch[quad];
      patch[GK_TILE_PLANE + quad] = word & 0xff00ffu, patch[2 * GK_TILE_PLANE + quad] = word >> 8 & 0xff00ffu;
    }
#endif
}

/* `count` channels are a whole tile's, or at most a vector's. Their next four terms lie `step` bytes further on. */
GK_FUNCTION void GK_NAME(const uint32_t *patch, int32_t rows, const int8_t *w, size_t step, size_t next_block,
                         int32_t quads, int32_t count, uint32_t *sums, int is_first, int32_t is_narrow) {
  (void)is_narrow;
#if defined(GK_TILE_VECTORS)
#define GK_TILE(height, vectors, narrow) \
  gk_tile_vectors(patch, w, step, next_block, quads, sums, is_first, height, vectors, narrow)
#define GK_TILES(narrow) \
  if (count != GK_TILE_CHANNELS) GK_TILE(GK_TILE_ROWS, 1, narrow); \
  else if (rows == 1) GK_TILE(1, GK_TILE_VECTORS, narrow); \
  else GK_TILE(GK_TILE_ROWS, GK_TILE_VECTORS, narrow)
#if defined(GK_TILE_NARROW)
  if (is_narrow) {
    GK_TILES(1);
    return;
  }
#endif
  GK_TILES(0);
#else
  int32_t c = 0;
  (void)next_block;
  if (is_first) memset(sums, 0, sizeof *sums * GK_TILE_ROWS * GK_TILE_CHANNELS);
#if defined(GK_INTEGER_DSP)
  for (; rows == 2 && c + 1 < count; c += 2) gk_tile_four(patch, w + 4 * c, step, quads, sums + c);
#endif
  for (; c < count; c++)
    for (int32_t r = 0; r < rows; r++) {
      uint32_t *sum = sums + r * GK_TILE_CHANNELS + c;
      *sum = gk_tile_one(patch + r * (GK_TILE_TERMS / 4), w + 4 * c, step, quads, *sum);
    }
#endif
}
