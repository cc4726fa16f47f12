/* The position of a column's first NaN, or else of its first largest magnitude. */
static int64_t GK_NAME_pivot(const GK_T *x, int64_t length) {
  enum { lanes = 16 };
  GK_T largest[lanes] = {0}, sums[lanes] = {0};
  int64_t i = 0;
  for (; i + lanes <= length; i += lanes)
    for (int l = 0; l < lanes; l++) {
      const GK_T size = GK_F(fabs)(x[i + l]);
      largest[l] = size > largest[l] ? size : largest[l];
      sums[l] += size;
    }
  GK_T best = 0, sum = 0;
  for (int l = 0; l < lanes; l++) best = largest[l] > best ? largest[l] : best, sum += sums[l];
  for (; i < length; i++) best = GK_F(fabs)(x[i]) > best ? GK_F(fabs)(x[i]) : best, sum += GK_F(fabs)(x[i]);
  i = 0;
  if (sum != sum) while (x[i] == x[i]) i++;
  else while (GK_F(fabs)(x[i]) < best) i++;
  return i;
}

/* The LU factors of the last `height` rows and first `width` columns of a matrix in strips, each `full` rows long.
   The panel is tall, so the work is done on its columns, which lie `stride` apart in the workspace. Finished columns
   are taken from later ones in runs, as in `solve_columns`. */
static void GK_NAME(const GK_T *GK_RESTRICT strips, GK_T *GK_RESTRICT lu, int64_t *order, GK_T *sign, double *work,
                    int64_t count, int64_t full, int64_t height, int64_t width, int64_t stride) {
  enum { strip = 32, band = 16 };
  GK_T *const columns = (GK_T *)work;
  (void)count;
  strips += (full - height) * strip;
  for (int64_t top = 0; top < height; top += band)
    for (int64_t j = 0; j < width; j++) {
      const GK_T *const source = strips + j / strip * full * strip + j % strip;
      const int64_t end = top + band < height ? top + band : height;
      GK_ROLLED for (int64_t i = top; i < end; i++) columns[j * stride + i] = source[i * strip];
    }
  for (int64_t i = 0; i < height; i++) order[i] = i;
  *sign = 1;
  for (int64_t k = 0; k < width; k++) {
    const int64_t run = k % 4 ? k % 4 : k & -k, next = k % 4 ? 1 : run < width - k ? run : width - k;
    GK_T *const x = columns + k * stride;
    for (int64_t done = k - run; done + 1 < k; done++)
      for (GK_T *y = x; y < x + next * stride; y += stride) {
        const GK_T factor = y[done];
        GK_INDEPENDENT for (int64_t i = done + 1; i < k; i++) y[i] -= factor * columns[done * stride + i];
      }
    gk_subtract_product_GK_S(x + k, next, height - k, x - run * stride + k, stride, x + k - run, stride, 1, run);
    const int64_t best = k + GK_NAME_pivot(x + k, height - k), position = order[best];
    order[best] = order[k];
    order[k] = position;
    if (best != k) *sign = -*sign;
    for (GK_T *y = columns; y < columns + width * stride; y += stride) {
      const GK_T held = y[k];
      y[k] = y[best];
      y[best] = held;
    }
    const GK_T pivot = x[k];
    if (pivot != 0)
      for (int64_t i = k + 1; i < height; i++) x[i] /= pivot;
  }
  for (int64_t i = 0; i < height; i++)
    GK_ROLLED for (int64_t j = 0; j < width; j++) lu[i * width + j] = columns[j * stride + i];
}
