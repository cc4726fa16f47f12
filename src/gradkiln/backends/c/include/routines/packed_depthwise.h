/* The sums of `count` channels over the `rows` by `columns` taps that lie inside the image. The steps are those from
   one tap to the next, across and down, in the image and in the weights. */
GK_FUNCTION void GK_NAME_sums(const GK_T *x, const int8_t *w, uint32_t *GK_RESTRICT sums, int32_t count, int32_t rows,
                              int32_t columns, int32_t x_across, int32_t x_down, int32_t w_across, int32_t w_down,
                              int32_t padding) {
  int32_t first = 0;
#if defined(GK_INTEGER_DSP) && !defined(GK_INTEGER_VECTORS)
  const uint32_t offsets = (uint16_t)-padding * 0x10001u;
  for (; first + 4 <= count; first += 4) {
    uint32_t a = 0, b = 0, c = 0, d = 0;
    for (int32_t i = 0; i < rows; i++) {
      const GK_T *row = x + (first + i * x_down);
      const int8_t *taps = w + (first + i * w_down);
      for (int32_t j = columns;; row += x_across, taps += w_across) {
        uint32_t odd = gk_integer_word(row), even;
        const uint32_t weights = gk_integer_word(taps);
        if ((GK_T)-1 > 0) __asm__("uxtab16 %0, %2, %1\n\tuxtab16 %1, %2, %1, ror #8" : "=&r"(even), "+&r"(odd) : "r"(offsets));
        else __asm__("sxtab16 %0, %2, %1\n\tsxtab16 %1, %2, %1, ror #8" : "=&r"(even), "+&r"(odd) : "r"(offsets));
        const uint32_t even_weights = gk_even_signed(weights), odd_weights = gk_odd_signed(weights);
        a = gk_add_low_product(a, even, even_weights), c = gk_add_high_product(c, even, even_weights);
        b = gk_add_low_product(b, odd, odd_weights), d = gk_add_high_product(d, odd, odd_weights);
        if (!--j) break;
      }
    }
    sums[first] = a, sums[first + 1] = b, sums[first + 2] = c, sums[first + 3] = d;
  }
  if (first == count) return;
#endif
  for (int32_t c = first; c < count; c++) sums[c] = 0;
  for (int32_t i = 0; i < rows; i++)
    for (int32_t j = 0; j < columns; j++) {
      const GK_T *GK_RESTRICT row = x + (i * x_down + j * x_across);
      const int8_t *GK_RESTRICT taps = w + (i * w_down + j * w_across);
      /* The product fits 16 bits, and vectors have twice as many of those. */
      for (int32_t c = first; c < count; c++) sums[c] += (uint32_t)(int16_t)((row[c] - padding) * taps[c]);
    }
}

/* A convolution in which each channel has one filter of its own. The weights have their channels last. */
GK_FUNCTION void GK_NAME(const GK_T *x, const int8_t *weights, const int32_t *bias, const int32_t *scaling, void *y,
                         int32_t images, int32_t height, int32_t width, int32_t channels, int32_t results_down,
                         int32_t results_across, int32_t window_height, int32_t window_width, int32_t step_down,
                         int32_t step_across, int32_t dilation_down, int32_t dilation_across, int32_t above,
                         int32_t before, int32_t padding, int32_t scales, int32_t rounding, int32_t zero, int32_t low,
                         int32_t high) {
  enum { AT_ONCE = 64 };
  const gk_integer_output output = {bias, scaling, scales, rounding, zero, low, high};
  uint32_t sums[AT_ONCE];
  size_t at = 0;
  for (int32_t image = 0; image < images; image++, x += height * width * channels)
    for (int32_t down = 0; down < results_down; down++) {
      int32_t top = down * step_down - above, i = 0, rows = 0;
      for (; top < 0 && i < window_height; i++) top += dilation_down;
      while (i + rows < window_height && top + rows * dilation_down < height) rows++;
      for (int32_t across = 0; across < results_across; across++, at += (size_t)channels) {
        int32_t left = across * step_across - before, j = 0, columns = 0;
        for (; left < 0 && j < window_width; j++) left += dilation_across;
        while (j + columns < window_width && left + columns * dilation_across < width) columns++;
        const int is_inside = rows && columns;
        const GK_T *corner = x + (is_inside ? (top * width + left) * channels : 0);
        const int8_t *w = weights + (is_inside ? (i * window_width + j) * channels : 0);
        for (int32_t channel = 0; channel < channels; channel += AT_ONCE) {
          const int32_t count = gk_integer_least_i32(channels - channel, AT_ONCE);
          GK_NAME_sums(corner + channel, w + channel, sums, count, is_inside ? rows : 0, columns,
                       dilation_across * channels, dilation_down * width * channels, channels, window_width * channels,
                       padding);
          gk_integer_finish_u8(sums, y, at + (size_t)channel, channel, count, &output);
        }
      }
    }
}
