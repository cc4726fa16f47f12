/* An image with its channels last, and a window that slides over it. */
typedef struct {
  int32_t height, width, channels, window_height, window_width, dilation_down, dilation_across;
  int32_t depth; /* The channels of one group. */
  uint8_t flip, padding; /* What makes a byte unsigned, and the unsigned byte that surrounds the image. */
} gk_integer_image;

/* Where one result's window starts. */
typedef struct {
  const uint8_t *image;
  int32_t top, left;
} gk_integer_corner;

/* Copy the window's terms from `term` up to `end`, and fill the last word. */
GK_FUNCTION void GK_NAME(uint8_t *GK_RESTRICT patch, const gk_integer_image *image, const gk_integer_corner *corner,
                         int32_t term, int32_t end) {
  const int32_t depth = image->depth, window_width = image->window_width;
  const int is_dense = depth == image->channels && image->dilation_across == 1;
  const uint8_t flip = image->flip;
  int32_t within = 0, i = 0, j = 0;
  if (term) within = term % depth, i = term / depth / window_width, j = term / depth % window_width;
  while (term < end) {
    const int32_t y = corner->top + i * image->dilation_down, x = corner->left + j * image->dilation_across;
    const int is_inside = y >= 0 && y < image->height && x >= 0 && x < image->width;
    const int32_t taps = is_inside && is_dense ? gk_integer_least_i32(window_width - j, image->width - x) : 1;
    const int32_t run = gk_integer_least_i32(taps * depth - within, end - term);
    if (is_inside) {
      const uint8_t *GK_RESTRICT source = corner->image + ((y * image->width + x) * image->channels + within);
      int32_t k = 0;
#if defined(GK_INTEGER_DSP)
      for (; k + 4 <= run; k += 4) {
        const uint32_t word = gk_integer_word(source + k) ^ flip * 0x01010101u;
        __builtin_memcpy(patch + k, &word, sizeof word);
      }
#endif
      for (; k < run; k++) patch[k] = source[k] ^ flip;
    } else {
      memset(patch, image->padding, (size_t)run);
    }
    patch += run, term += run, within = 0, j += taps;
    if (j == window_width) i++, j = 0;
  }
  for (; term % 4; term++) *patch++ = 0;
}
