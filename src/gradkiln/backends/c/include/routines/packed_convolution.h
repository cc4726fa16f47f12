/* A convolution of bytes, or with a window of 1 by 1 a product. It stores nothing but a few windows at a time.
   The bias allows for the input's zero point, as that of an unsigned byte. */
GK_FUNCTION void GK_NAME(const GK_T *x, const int8_t *weights, const int32_t *bias, const int32_t *scaling, void *y,
                         int32_t images, int32_t height, int32_t width, int32_t channels, int32_t results_down,
                         int32_t results_across, int32_t window_height, int32_t window_width, int32_t step_down,
                         int32_t step_across, int32_t dilation_down, int32_t dilation_across, int32_t above,
                         int32_t before, int32_t padding, int32_t scales, int32_t rounding, int32_t zero, int32_t low,
                         int32_t high, int32_t groups, int32_t filters, int32_t is_narrow) {
  const uint8_t flip = (GK_T)-1 > 0 ? 0 : 128;
  const gk_integer_image image = {height, width, channels, window_height, window_width, dilation_down, dilation_across,
                                  channels / groups, flip, (uint8_t)((uint8_t)padding ^ flip)};
  const gk_integer_output output = {bias, scaling, scales, rounding, zero, low, high};
  const int32_t terms = window_height * window_width * image.depth, quads = (terms + 3) / 4;
  const int32_t panel = (GK_PANEL_BYTES / 256 / quads + 1) * 64;
  const size_t results = (size_t)images * (size_t)(results_down * results_across), filter_bytes = 4 * (size_t)quads;
  uint32_t patch[GK_TILE_PLANES * GK_TILE_ROWS * GK_TILE_TERMS / 4], sums[GK_TILE_ROWS * GK_TILE_CHANNELS];
  gk_integer_corner corners[GK_TILE_ROWS];
  for (int32_t r = 0; r < GK_TILE_ROWS; r++) /* A tile may compute rows that are not there. */
    memset(patch + r * (GK_TILE_TERMS / 4), 0, (size_t)gk_integer_least_i32(4 * quads, GK_TILE_TERMS));

  for (int32_t group = 0; group < groups; group++, weights += (size_t)filters * filter_bytes)
    for (int32_t start = 0; start < filters; start += panel) {
      const int32_t end = gk_integer_least_i32(start + panel, filters);
      size_t offset = (size_t)(group * image.depth);
      int32_t down = 0, across = 0;
      for (size_t result = 0; result < results; result += GK_TILE_ROWS) {
        const int32_t rows = results - result < GK_TILE_ROWS ? (int32_t)(results - result) : GK_TILE_ROWS;
        for (int32_t r = 0; r < rows; r++) {
          corners[r].image = (const uint8_t *)x + offset;
          corners[r].top = down * step_down - above, corners[r].left = across * step_across - before;
          if (++across == results_across) across = 0, down++;
          if (down == results_down) down = 0, offset += (size_t)(height * width * channels);
        }
        for (int32_t filter = start, count; filter < end; filter += count) {
          const int32_t block = filter & -GK_BLOCK_CHANNELS;
          const size_t step = 4 * (size_t)gk_integer_least_i32(GK_BLOCK_CHANNELS, filters - block);
          const int8_t *w = weights + (size_t)block * filter_bytes + 4 * (filter - block);
          count = gk_integer_least_i32(end - filter, end - filter < GK_TILE_CHANNELS ? GK_TILE_LANES : GK_TILE_CHANNELS);
          for (int32_t term = 0; term < terms; term += GK_TILE_TERMS) {
            const int32_t last = gk_integer_least_i32(term + GK_TILE_TERMS, terms);
            if (filter == start || terms > GK_TILE_TERMS) {
              for (int32_t r = 0; r < rows; r++)
                gk_integer_patch_u8((uint8_t *)patch + r * GK_TILE_TERMS, &image, corners + r, term, last);
              gk_tile_prepare(patch, (last - term + 3) / 4, is_narrow);
            }
            gk_integer_tile_u8(patch, rows, w + (size_t)(term / 4) * step, step, GK_BLOCK_CHANNELS * filter_bytes,
                               (last - term + 3) / 4, count, sums, !term, is_narrow);
          }
          for (int32_t r = 0, channel = group * filters + filter; r < rows; r++) {
            const size_t at = (result + (size_t)r) * (size_t)(groups * filters) + (size_t)channel;
            gk_integer_finish_u8(sums + r * GK_TILE_CHANNELS, y, at, channel, count, &output);
          }
        }
      }
    }
}
