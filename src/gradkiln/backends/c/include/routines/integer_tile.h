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

/* To each word of `sum`, the four products of the bytes in that word of `x` and of `w`. */
GK_INLINE gk_tile_words gk_tile_dot(gk_tile_words sum, gk_tile_words x, gk_tile_words w) {
#if defined(GK_TILE_DOT)
  __asm__(GK_TILE_DOT : "+" GK_TILE_REGISTER(sum) : GK_TILE_REGISTER(x), GK_TILE_REGISTER(w));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
#elif defined(GK_TILE_SIGNED)
  gk_tile_words low, high;
  __asm__("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b\n\t"
          "saddlp %0.4s, %0.8h\n\tsaddlp %1.4s, %1.8h\n\taddp %0.4s, %0.4s, %1.4s"
          : "=&w"(low), "=&w"(high) : "w"(x), "w"(w));
  sum += low;
#else
  /* As halves: the instruction that multiplies bytes would saturate. */
  typedef int16_t halves __attribute__((vector_size(4 * GK_TILE_LANES)));
  typedef uint16_t unsigned_halves __attribute__((vector_size(4 * GK_TILE_LANES)));
  const halves xs[2] = {(halves)x & 255, (halves)((unsigned_halves)x >> 8)};
  const halves ws[2] = {(halves)((unsigned_halves)w << 8) >> 8, (halves)w >> 8};
  GK_UNROLL for (int i = 0; i < 2; i++) {
    gk_tile_words pairs;
#if defined(__AVX__)
    __asm__("vpmaddwd %2, %1, %0" : "=" GK_TILE_REGISTER(pairs) : GK_TILE_REGISTER(xs[i]), GK_TILE_REGISTER(ws[i]));
#else
    __asm__("pmaddwd %2, %0" : "=x"(pairs) : "0"(xs[i]), "x"(ws[i]));
#endif
    sum += pairs;
  }
#endif
  return sum;
}

/* A vector may reach past the block's last channel. Nothing uses those lanes, and the weights end in spare bytes. */
GK_INLINE void gk_tile_vectors(const uint32_t *patch, const int8_t *w, size_t step, size_t next_block, int32_t quads,
                               uint32_t *sums, int is_first, int vectors) {
  const gk_tile_words nothing = {0};
  gk_tile_words totals[GK_TILE_ROWS][GK_TILE_VECTORS], weights[GK_TILE_VECTORS], offsets[GK_TILE_VECTORS];
  GK_UNROLL for (int v = 0; v < GK_TILE_VECTORS; v++) {
    offsets[v] = weights[v] = nothing;
    GK_UNROLL for (int r = 0; r < GK_TILE_ROWS; r++) totals[r][v] = nothing;
  }
  for (int32_t quad = 0; quad < quads; quad++, w += step, patch++) {
    GK_UNROLL for (int v = 0; v < vectors; v++) {
      gk_tile_words loaded;
      memcpy(&loaded, w + (size_t)v * (GK_TILE_LANES == GK_BLOCK_CHANNELS ? next_block : sizeof loaded), sizeof loaded);
      weights[v] = loaded;
#if defined(GK_TILE_SIGNED)
      offsets[v] = gk_tile_dot(offsets[v], nothing + 0x80808080u, loaded);
#endif
    }
    GK_UNROLL for (int r = 0; r < GK_TILE_ROWS; r++) {
      gk_tile_words x = nothing + gk_integer_word(patch + r * (GK_TILE_TERMS / 4));
#if defined(GK_TILE_SIGNED)
      x ^= 0x80808080u; /* Arm multiplies bytes of one signedness. The offsets make up for the 128 taken here. */
#endif
      GK_UNROLL for (int v = 0; v < vectors; v++) totals[r][v] = gk_tile_dot(totals[r][v], x, weights[v]);
    }
  }
  GK_UNROLL for (int r = 0; r < GK_TILE_ROWS; r++)
    GK_UNROLL for (int v = 0; v < vectors; v++) {
      uint32_t *place = sums + r * GK_TILE_CHANNELS + v * GK_TILE_LANES;
      gk_tile_words total = nothing;
      if (!is_first) memcpy(&total, place, sizeof total);
      total += totals[r][v] - offsets[v];
      memcpy(place, &total, sizeof total);
    }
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

/* `count` channels are a whole tile's, or at most a vector's. Their next four terms lie `step` bytes further on. */
GK_FUNCTION void GK_NAME(const uint32_t *patch, int32_t rows, const int8_t *w, size_t step, size_t next_block,
                         int32_t quads, int32_t count, uint32_t *sums, int is_first) {
#if defined(GK_TILE_VECTORS)
  (void)rows;
  if (count == GK_TILE_CHANNELS) gk_tile_vectors(patch, w, step, next_block, quads, sums, is_first, GK_TILE_VECTORS);
  else gk_tile_vectors(patch, w, step, next_block, quads, sums, is_first, 1);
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
