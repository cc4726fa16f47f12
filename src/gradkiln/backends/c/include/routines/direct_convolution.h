/* Four output channels at a time. Past the last one, that is computed again. */
GK_FUNCTION void GK_NAME(const GK_T *x, const GK_T *kernel, GK_T *result, int64_t items, const int32_t *table) {
  gk_direct_form_GK_S form;
  const gk_direct_axis_GK_S *const axes = form.axes;
  memcpy(&form, table, sizeof form);
  (void)items;
  for (int32_t position = form.batch.count * axes[0].count * axes[1].count * axes[2].count; position--;) {
    int32_t taps[3], at[3];
    gk_direct_slide_GK_S(&form, position, taps, at);
    /* Of the input channels and the taps along a row, the more go innermost. */
    const gk_direct_loop_GK_S along = {taps[2], axes[2].dilation * axes[2].in, axes[2].kernel, 0};
    const gk_direct_loop_GK_S inner = along.count > form.inputs.count ? along : form.inputs;
    const gk_direct_loop_GK_S outer = along.count > form.inputs.count ? form.inputs : along;
    for (int32_t group = 0; group < form.groups.count; group++) {
      for (int32_t channel = 0; channel < form.outputs.count; channel += 4) {
        const int32_t more = form.outputs.count - channel - 1, step = form.outputs.kernel;
        const int32_t second = more > 0 ? step : 0, third = more > 1 ? 2 * step : 0, fourth = more > 2 ? 3 * step : 0;
        GK_T sums[4] = {0, 0, 0, 0};
        for (int32_t plane = 0; plane < taps[0]; plane++) for (int32_t row = 0; row < taps[1]; row++) {
          const int32_t from = at[0] + group * form.groups.in + plane * axes[0].dilation * axes[0].in + row * axes[1].dilation * axes[1].in;
          const int32_t tap = at[1] + group * form.groups.kernel + channel * step + plane * axes[0].kernel + row * axes[1].kernel;
          GK_T a = 0, b = 0, c = 0, d = 0;
          for (int32_t turn = 0; turn < outer.count; turn++) {
            int32_t i = from + turn * outer.in, k = tap + turn * outer.kernel, left = inner.count;
            if (!more) for (; left--; i += inner.in, k += inner.kernel) a += x[i] * kernel[k];
            else for (; left--; i += inner.in, k += inner.kernel) {
              const GK_T value = x[i], *const weights = kernel + k;
              a += value * weights[0], b += value * weights[second], c += value * weights[third], d += value * weights[fourth];
            }
          }
          sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d;
        }
        for (int32_t own = 0; own < 4 && own <= more; own++)
          result[at[2] + group * form.groups.out + (channel + own) * form.outputs.out] = sums[own];
      }
    }
  }
}
