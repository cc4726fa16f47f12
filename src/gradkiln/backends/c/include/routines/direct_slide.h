/* One spatial axis of a convolution or a pooling. Distances are in elements. */
typedef struct { int32_t count, in, kernel, out; } gk_direct_loop_GK_S;
typedef struct { int32_t count, length, taps, stride, dilation, before, in, kernel, out; } gk_direct_axis_GK_S;
typedef struct {
  gk_direct_loop_GK_S batch, groups, outputs, inputs;
  gk_direct_axis_GK_S axes[3];
} gk_direct_form_GK_S;

/* For the `position`th point of the result: how many taps of each axis meet the input, and in `at` where the first of
   them lies in the input and in the kernel, and the point in the result. */
GK_FUNCTION void GK_NAME(const gk_direct_form_GK_S *form, int32_t position, int32_t taps[3], int32_t at[3]) {
  at[0] = at[1] = at[2] = 0;
  for (int number = 2; number >= 0; number--) {
    const gk_direct_axis_GK_S *axis = form->axes + number;
    const int32_t own = position % axis->count;
    int32_t first = 0, start = own * axis->stride - axis->before, end = axis->taps;
    while (start < 0 && first < end) first++, start += axis->dilation;
    while (end > first && start + (end - 1 - first) * axis->dilation >= axis->length) end--;
    if ((taps[number] = end - first) != 0) at[0] += start * axis->in, at[1] += first * axis->kernel;
    at[2] += own * axis->out;
    position /= axis->count;
  }
  at[0] += position * form->batch.in, at[2] += position * form->batch.out;
}
