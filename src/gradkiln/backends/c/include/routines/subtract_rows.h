/* Takes `count` rows, each times its factor, from `row` in turn. Four at a time save most of the loads and stores. */
static void GK_NAME(GK_T *GK_RESTRICT row, int64_t length, const GK_T *GK_RESTRICT rows, int64_t stride,
                    const GK_T *GK_RESTRICT factors, int64_t step, int64_t count) {
  int64_t k = 0;
  for (; k + 4 <= count; k += 4) {
    const GK_T *x = rows + k * stride, *f = factors + k * step, a = f[0], b = f[step], c = f[2 * step], d = f[3 * step];
    for (int64_t j = 0; j < length; j++)
      row[j] = row[j] - a * x[j] - b * x[stride + j] - c * x[2 * stride + j] - d * x[3 * stride + j];
  }
  for (; k < count; k++)
    for (int64_t j = 0; j < length; j++) row[j] -= factors[k * step] * rows[k * stride + j];
}
