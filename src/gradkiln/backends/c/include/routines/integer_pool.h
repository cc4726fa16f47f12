/* The largest or the mean of the bytes in each window that lie inside the image. A mean's ties go away from zero. */
GK_FUNCTION void GK_NAME(const GK_T *GK_RESTRICT x, GK_T *GK_RESTRICT y, int32_t images, int32_t height, int32_t width,
                         int32_t channels, int32_t results_down, int32_t results_across, int32_t window_height,
                         int32_t window_width, int32_t step_down, int32_t step_across, int32_t dilation_down,
                         int32_t dilation_across, int32_t above, int32_t before, int32_t is_mean) {
  enum { AT_ONCE = 32 };
  const int32_t start = is_mean || (GK_T)-1 > 0 ? 0 : -128;
  int32_t totals[AT_ONCE];
  for (int32_t image = 0; image < images; image++, x += height * width * channels)
    for (int32_t down = 0; down < results_down; down++)
      for (int32_t across = 0; across < results_across; across++, y += channels)
        for (int32_t channel = 0; channel < channels; channel += AT_ONCE) {
          const int32_t count = channels - channel < AT_ONCE ? channels - channel : AT_ONCE;
          int32_t taps = 0;
          for (int32_t c = 0; c < AT_ONCE; c++) totals[c] = start;
          for (int32_t i = 0, top = down * step_down - above; i < window_height; i++, top += dilation_down)
            for (int32_t j = 0, left = across * step_across - before; j < window_width; j++, left += dilation_across) {
              if (top < 0 || top >= height || left < 0 || left >= width) continue;
              const GK_T *row = x + ((top * width + left) * channels + channel);
              taps++;
              if (is_mean) for (int32_t c = 0; c < count; c++) totals[c] += row[c];
              else for (int32_t c = 0; c < count; c++) totals[c] = row[c] > totals[c] ? row[c] : totals[c];
            }
          if (is_mean && taps)
            for (int32_t c = 0; c < count; c++) totals[c] = (totals[c] + (totals[c] < 0 ? -taps : taps) / 2) / taps;
          for (int32_t c = 0; c < count; c++) y[channel + c] = (GK_T)totals[c];
        }
}
