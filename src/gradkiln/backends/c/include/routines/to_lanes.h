/* The factorisations work in double precision on a group of up to 16 matrices, each in one lane of a vector. Element
   (i, j) of the matrix in lane l lies at (j * height + i) * lanes + l. No lane affects the values of another.

   This copies `count` matrices into a group, and repeats the last in the lanes that are left. Their elements lie `down`
   and `across` apart. `spoiled` becomes NaN for a matrix that is not finite and zero for others, to add to results. */
GK_INLINE void GK_NAME(const GK_T *a, double *GK_RESTRICT group, double *GK_RESTRICT spoiled, int64_t count,
                       int64_t height, int64_t width, int64_t down, int64_t across, int lanes) {
  GK_ROLLED for (int l = 0; l < lanes; l++) {
    const GK_T *const matrix = a + (l < count ? l : count - 1) * height * width;
    int is_finite = 1;
    for (int64_t j = 0; j < width; j++)
      for (int64_t i = 0; i < height; i++) {
        const GK_T x = matrix[i * down + j * across];
        is_finite &= x - x == 0;
        group[(j * height + i) * lanes + l] = (double)x;
      }
    spoiled[l] = is_finite ? 0 : (double)NAN;
  }
}
