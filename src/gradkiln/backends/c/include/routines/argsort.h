/* NaN is larger than every number. */
static int GK_NAME_precedes(GK_T a, GK_T b) { return !(a >= b) & (a == a); }

static void GK_NAME_merge(const GK_T *x, const int64_t *from, int64_t *to, int64_t start, int64_t middle, int64_t end) {
  int64_t left = start, right = middle, next = start;
  if (middle - start == end - middle) {
    /* Each comparison waits for the last, so both ends are filled at once.
       Each end takes only as many elements as one run holds, so neither reads past a run. */
    for (int64_t last_left = middle - 1, last_right = end - 1; next < middle;) {
      const int64_t take_right = GK_NAME_precedes(x[from[right]], x[from[left]]);
      const int64_t take_left = GK_NAME_precedes(x[from[last_right]], x[from[last_left]]);
      to[next++] = from[take_right ? right : left];
      to[--end] = from[take_left ? last_left : last_right];
      right += take_right, left += 1 - take_right, last_left -= take_left, last_right -= 1 - take_left;
    }
    return;
  }
  while (left < middle && right < end) {
    int64_t take_right = GK_NAME_precedes(x[from[right]], x[from[left]]);
    to[next++] = from[take_right ? right : left];
    right += take_right;
    left += 1 - take_right;
  }
  while (left < middle) to[next++] = from[left++];
  while (right < end) to[next++] = from[right++];
}

/* One pass of a radix sort: by the byte at `shift` of each key's distance from the least. */
static void GK_NAME_deal(const GK_T *x, const int64_t *from, int64_t *to, int64_t length, uint64_t least, int shift) {
  size_t next[256] = {0}, total = 0;
  for (int64_t i = 0; i < length; i++) next[((uint64_t)x[i] - least) >> shift & 255]++;
  for (int digit = 0; digit < 256; digit++) total += next[digit], next[digit] = total - next[digit];
  for (int64_t i = 0; i < length; i++) to[next[((uint64_t)x[from[i]] - least) >> shift & 255]++] = from[i];
}

/* A stable sort of each row's positions: many integers byte by byte, and all else by merging from the bottom up. */
static void GK_NAME(const GK_T *x, int64_t *order, int64_t *spare, int64_t rows, int64_t length) {
  enum { fewest_to_deal = 128 };
  for (int64_t row = 0; row < rows; row++, x += length, order += length) {
    int64_t *from = order, *to = spare, *done;
    for (int64_t i = 0; i < length; i++) from[i] = i;
    if ((GK_T)0.5 == 0 && length >= fewest_to_deal) {
      GK_T least = x[0], most = x[0];
      for (int64_t i = 1; i < length; i++) least = x[i] < least ? x[i] : least, most = x[i] > most ? x[i] : most;
      for (int shift = 0; shift < 64 && ((uint64_t)most - (uint64_t)least) >> shift; shift += 8) {
        GK_NAME_deal(x, from, to, length, (uint64_t)least, shift);
        done = to, to = from, from = done;
      }
    } else {
      for (int64_t width = 1; width < length; width *= 2) {
        for (int64_t start = 0; start < length; start += 2 * width) {
          int64_t middle = start + width < length ? start + width : length;
          GK_NAME_merge(x, from, to, start, middle, middle + width < length ? middle + width : length);
        }
        done = to, to = from, from = done;
      }
    }
    if (from != order)
      for (int64_t i = 0; i < length; i++) order[i] = from[i];
  }
}
