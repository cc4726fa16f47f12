/* The scores of `count` keys from `first` on, with a lane for each query. Hidden ones are minus infinity.
   Returns 0, having done nothing, if all are hidden and it `may_skip` them. */
#define GK_QUERIES 32
#define GK_KEYS 48
GK_FUNCTION int GK_NAME(GK_T *GK_RESTRICT scores, const GK_T *queries, const GK_T *keys, const GK_T *mask,
                        const int32_t *ends, int64_t first, int64_t count, int64_t width, int64_t mask_lanes,
                        int may_skip) {
  const GK_T hidden = -(GK_T)INFINITY;
  int is_seen = !mask_lanes || !may_skip, is_cut = 0;
  mask += first * mask_lanes;
  if (!is_seen) for (int64_t at = 0; at < count * mask_lanes; at++) is_seen |= mask[at] != hidden;
  if (!is_seen) return 0;
  gk_small_product_GK_S(scores, keys + first * width, queries, count, GK_QUERIES, width, width, 1, 0);
  for (int j = 0; j < GK_QUERIES; j++) is_cut |= ends[j] < (int32_t)(first + count);
  if (!mask_lanes && !is_cut) return 1;
  for (int64_t key = 0; key < count; key++, scores += GK_QUERIES, mask += mask_lanes) {
    const int32_t position = (int32_t)(first + key);
    if (mask_lanes > 1) {
      GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) {
        const GK_T added = mask[j], score = scores[j] + added;
        scores[j] = (added == hidden) | (position >= ends[j]) ? hidden : score;
      }
    } else {
      const GK_T added = mask_lanes ? *mask : 0;
      const int32_t compared = added == hidden ? INT32_MAX : position;
      GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) {
        const GK_T score = scores[j] + added;
        scores[j] = compared >= ends[j] ? hidden : score;
      }
    }
  }
  return 1;
}
