/* Stockham's transform, on real and imaginary parts. A pass reads one pair of arrays and writes the other, so nothing
   needs reordering. Before it, `stride` interleaved transforms remain; after it, `radix` times as many shorter ones. */
GK_INLINE void GK_NAME_four(const GK_T *x, const GK_T *y, GK_T *u, GK_T *v, int64_t quarter, int64_t stride,
                            GK_T c1, GK_T s1, GK_T c2, GK_T s2, GK_T c3, GK_T s3) {
  const GK_T ax = x[0] + x[2 * quarter], ay = y[0] + y[2 * quarter], bx = x[0] - x[2 * quarter], by = y[0] - y[2 * quarter];
  const GK_T cx = x[quarter] + x[3 * quarter], cy = y[quarter] + y[3 * quarter];
  const GK_T dx = x[quarter] - x[3 * quarter], dy = y[quarter] - y[3 * quarter];
  const GK_T x1 = bx + dy, y1 = by - dx, x2 = ax - cx, y2 = ay - cy, x3 = bx - dy, y3 = by + dx;
  u[0] = ax + cx, u[stride] = x1 * c1 - y1 * s1, u[2 * stride] = x2 * c2 - y2 * s2, u[3 * stride] = x3 * c3 - y3 * s3;
  v[0] = ay + cy, v[stride] = x1 * s1 + y1 * c1, v[2 * stride] = x2 * s2 + y2 * c2, v[3 * stride] = x3 * s3 + y3 * c3;
}

GK_INLINE void GK_NAME_fours(const GK_T *GK_RESTRICT x, const GK_T *GK_RESTRICT y, GK_T *GK_RESTRICT u,
                             GK_T *GK_RESTRICT v, const GK_T *c, const GK_T *s, int64_t quarter, int64_t stride) {
  for (int64_t p = 0; p < quarter; p += stride) {
    const GK_T c1 = c[p], s1 = s[p], c2 = c[2 * p], s2 = s[2 * p], c3 = c[3 * p], s3 = s[3 * p];
    GK_INDEPENDENT for (int64_t q = 0; q < stride; q++)
      GK_NAME_four(x + p + q, y + p + q, u + 4 * p + q, v + 4 * p + q, quarter, stride, c1, s1, c2, s2, c3, s3);
  }
}

/* Two results of an odd radix are m + id and m - id. Each is then turned by its own root. */
GK_INLINE void GK_NAME_pair(GK_T *u, GK_T *v, int64_t first, int64_t second, GK_T mx, GK_T my, GK_T dx, GK_T dy,
                            GK_T c1, GK_T s1, GK_T c2, GK_T s2) {
  const GK_T x1 = mx - dy, y1 = my + dx, x2 = mx + dy, y2 = my - dx;
  u[first] = x1 * c1 - y1 * s1, u[second] = x2 * c2 - y2 * s2;
  v[first] = x1 * s1 + y1 * c1, v[second] = x2 * s2 + y2 * c2;
}

GK_INLINE void GK_NAME_threes(const GK_T *GK_RESTRICT x, const GK_T *GK_RESTRICT y, GK_T *GK_RESTRICT u,
                              GK_T *GK_RESTRICT v, const GK_T *c, const GK_T *s, int64_t part, int64_t stride) {
  const GK_T sine = s[part];
  for (int64_t p = 0; p < part; p += stride, u += 3 * stride, v += 3 * stride, x += stride, y += stride) {
    const GK_T c1 = c[p], s1 = s[p], c2 = c[2 * p], s2 = s[2 * p];
    GK_INDEPENDENT for (int64_t q = 0; q < stride; q++) {
      const GK_T ax = x[q + part] + x[q + 2 * part], bx = x[q + part] - x[q + 2 * part];
      const GK_T ay = y[q + part] + y[q + 2 * part], by = y[q + part] - y[q + 2 * part];
      u[q] = x[q] + ax, v[q] = y[q] + ay;
      GK_NAME_pair(u + q, v + q, stride, 2 * stride, x[q] - ax / 2, y[q] - ay / 2, sine * bx, sine * by, c1, s1, c2, s2);
    }
  }
}

GK_INLINE void GK_NAME_fives(const GK_T *GK_RESTRICT x, const GK_T *GK_RESTRICT y, GK_T *GK_RESTRICT u,
                             GK_T *GK_RESTRICT v, const GK_T *c, const GK_T *s, int64_t part, int64_t stride) {
  const GK_T near_c = c[part], near_s = s[part], far_c = c[2 * part], far_s = s[2 * part];
  for (int64_t p = 0; p < part; p += stride, u += 5 * stride, v += 5 * stride, x += stride, y += stride) {
    const GK_T c1 = c[p], s1 = s[p], c2 = c[2 * p], s2 = s[2 * p], c3 = c[3 * p], s3 = s[3 * p], c4 = c[4 * p], s4 = s[4 * p];
    GK_INDEPENDENT for (int64_t q = 0; q < stride; q++) {
      const GK_T ax = x[q + part] + x[q + 4 * part], bx = x[q + part] - x[q + 4 * part];
      const GK_T ay = y[q + part] + y[q + 4 * part], by = y[q + part] - y[q + 4 * part];
      const GK_T ex = x[q + 2 * part] + x[q + 3 * part], fx = x[q + 2 * part] - x[q + 3 * part];
      const GK_T ey = y[q + 2 * part] + y[q + 3 * part], fy = y[q + 2 * part] - y[q + 3 * part];
      u[q] = x[q] + ax + ex, v[q] = y[q] + ay + ey;
      GK_NAME_pair(u + q, v + q, stride, 4 * stride, x[q] + near_c * ax + far_c * ex, y[q] + near_c * ay + far_c * ey,
                   near_s * bx + far_s * fx, near_s * by + far_s * fy, c1, s1, c4, s4);
      GK_NAME_pair(u + q, v + q, 2 * stride, 3 * stride, x[q] + far_c * ax + near_c * ex, y[q] + far_c * ay + near_c * ey,
                   far_s * bx - near_s * fx, far_s * by - near_s * fy, c2, s2, c3, s3);
    }
  }
}

GK_FUNCTION void GK_NAME_pass(const GK_T *GK_RESTRICT x, const GK_T *GK_RESTRICT y, GK_T *GK_RESTRICT u,
                              GK_T *GK_RESTRICT v, const GK_T *c, const GK_T *s, int64_t length, int64_t stride, int64_t radix) {
  const int64_t part = length / radix;
  if (radix == 4 && stride == 1) { /* The squares and cubes of its roots follow the table, side by side. */
    const GK_T *more_c = c + length, *more_s = s + length;
    GK_INDEPENDENT for (int64_t p = 0; p < part; p++)
      GK_NAME_four(x + p, y + p, u + 4 * p, v + 4 * p, part, 1, c[p], s[p], more_c[p], more_s[p], more_c[part + p], more_s[part + p]);
  } else if (radix == 4 && stride == 4) GK_NAME_fours(x, y, u, v, c, s, part, 4);
  else if (radix == 4) GK_NAME_fours(x, y, u, v, c, s, part, stride);
  else if (radix == 3 && stride == 1) GK_NAME_threes(x, y, u, v, c, s, part, 1);
  else if (radix == 3) GK_NAME_threes(x, y, u, v, c, s, part, stride);
  else if (radix == 5) GK_NAME_fives(x, y, u, v, c, s, part, stride);
  else if (radix == 2 && part == stride) {
    GK_INDEPENDENT for (int64_t q = 0; q < part; q++)
      u[q] = x[q] + x[part + q], v[q] = y[q] + y[part + q], u[part + q] = x[q] - x[part + q], v[part + q] = y[q] - y[part + q];
  } else for (int64_t p = 0; p < part; p += stride) for (int64_t k = 0; k < radix; k++) {
    GK_T *const to_x = u + radix * p + k * stride, *const to_y = v + radix * p + k * stride;
    for (int64_t q = 0; q < stride; q++) to_x[q] = to_y[q] = 0;
    for (int64_t j = 0, power = p * k; j < radix; j++, power += k * part, power -= power < length ? 0 : length) {
      const GK_T cosine = c[power], sine = s[power], *const from_x = x + p + j * part, *const from_y = y + p + j * part;
      GK_INDEPENDENT for (int64_t q = 0; q < stride; q++)
        to_x[q] += from_x[q] * cosine - from_y[q] * sine, to_y[q] += from_x[q] * sine + from_y[q] * cosine;
    }
  }
}

GK_FUNCTION int64_t GK_NAME_radix(int64_t left) {
  int64_t radix = left % 4 ? 2 : 4;
  while (left % radix) radix++;
  return radix;
}

GK_FUNCTION void GK_NAME(const GK_T *real, const GK_T *imaginary, const GK_T *roots, GK_T *found_x, GK_T *found_y,
                         GK_T *spare_x, GK_T *spare_y, int64_t rows, int64_t length) {
  const GK_T *const sines = roots + length + (length % 4 ? 0 : length / 2);
  int passes = 0;
  for (int64_t left = length; left > 1; left /= GK_NAME_radix(left)) passes++;
  for (int64_t start = 0; start < rows * length; start += length) {
    const GK_T *x = real + start, *y = imaginary + start;
    if (!passes) found_x[start] = *x, found_y[start] = *y;
    for (int64_t stride = 1, left = passes; left; left--) {
      const int64_t radix = GK_NAME_radix(length / stride);
      GK_T *const u = left % 2 ? found_x + start : spare_x, *const v = left % 2 ? found_y + start : spare_y;
      GK_NAME_pass(x, y, u, v, roots, sines, length, stride, radix);
      x = u, y = v, stride *= radix;
    }
  }
}
