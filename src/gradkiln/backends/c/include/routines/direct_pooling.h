GK_FUNCTION void GK_NAME(const GK_T *x, GK_T *result, const int32_t *table, int is_maximum) {
  gk_direct_form_GK_S form;
  const gk_direct_axis_GK_S *const axes = form.axes;
  memcpy(&form, table, sizeof form);
  for (int32_t position = form.batch.count * axes[0].count * axes[1].count * axes[2].count; position--;) {
    int32_t taps[3], at[3];
    gk_direct_slide_GK_S(&form, position, taps, at);
    for (int32_t channel = 0; channel < form.groups.count; channel++) {
      GK_T total = is_maximum ? -(GK_T)INFINITY : 0;
      for (int32_t plane = 0; plane < taps[0]; plane++) for (int32_t row = 0; row < taps[1]; row++) {
        const int32_t from = at[0] + channel * form.groups.in + plane * axes[0].dilation * axes[0].in + row * axes[1].dilation * axes[1].in;
        for (int32_t tap = 0; tap < taps[2]; tap++) {
          const GK_T value = x[from + tap * axes[2].dilation * axes[2].in];
          total = !is_maximum ? total + value : value > total || value != value ? value : total;
        }
      }
      result[at[2] + channel * form.groups.out] = total;
    }
  }
}
