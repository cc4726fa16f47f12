/* An item is some blocks of one head's queries. Its `places` are its head, its mask, and whether it may skip.
   The softmax goes along with the keys: what has been summed is rescaled when a higher score turns up. */
GK_FUNCTION void GK_NAME(const GK_T *queries, const GK_T *all_keys, const GK_T *all_values, const GK_T *masks,
                         const int32_t *ends, const uint64_t *noise, const int64_t *places, GK_T *result,
                         GK_T *GK_RESTRICT peak, GK_T *GK_RESTRICT total, int64_t items, int64_t blocks, int64_t length,
                         int64_t width, int64_t value_width, int64_t mask_lanes, int64_t has_noise) {
  const GK_T hidden = -(GK_T)INFINITY;
  GK_T scores[GK_KEYS * GK_QUERIES], highest[GK_QUERIES], shift[GK_QUERIES], factor[GK_QUERIES], sum[GK_QUERIES];
  for (int64_t block = 0; block < items * blocks; block++) {
    const int64_t *place = places + block / blocks * 3;
    const GK_T *keys = all_keys + place[0] * length * width, *values = all_values + place[0] * length * value_width;
    const GK_T *mask = masks + (mask_lanes > 1 ? place[1] * blocks + block % blocks : place[1]) * length * mask_lanes;
    int64_t end = place[2] ? 0 : length;
    for (int j = 0; j < GK_QUERIES; j++) peak[j] = hidden, total[j] = 0, end = ends[j] > end ? ends[j] : end;
    for (int64_t at = 0; at < value_width * GK_QUERIES; at++) result[at] = 0;
    for (int64_t first = 0; first < end; first += GK_KEYS) {
      const int64_t count = end - first < GK_KEYS ? end - first : GK_KEYS;
      if (!gk_attention_scores_GK_S(scores, queries, keys, mask, ends, first, count, width, mask_lanes, (int)place[2]))
        continue;
      for (int j = 0; j < GK_QUERIES; j++) highest[j] = peak[j];
      for (const GK_T *row = scores; row < scores + count * GK_QUERIES; row += GK_QUERIES)
        for (int j = 0; j < GK_QUERIES; j++) highest[j] = row[j] > highest[j] ? row[j] : highest[j];
      GK_ROLLED GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) {
        shift[j] = highest[j] == hidden ? 0 : highest[j];
        factor[j] = gk_exp_GK_S(peak[j] - shift[j]);
        peak[j] = highest[j], sum[j] = 0;
      }
      for (GK_T *row = scores; row < scores + count * GK_QUERIES; row += GK_QUERIES)
        GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) sum[j] += row[j] = gk_exp_GK_S(row[j] - shift[j]);
      for (int j = 0; j < GK_QUERIES; j++) total[j] = total[j] * factor[j] + sum[j];
      for (GK_T *row = result; row < result + value_width * GK_QUERIES; row += GK_QUERIES)
        GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) row[j] *= factor[j];
      for (int64_t key = 0; key < count * has_noise; key++) {
        gk_attention_dropout_GK_S(factor, noise, first + key);
        for (int j = 0; j < GK_QUERIES; j++) scores[key * GK_QUERIES + j] *= factor[j];
      }
      gk_small_product_GK_S(result, values + first * value_width, scores, value_width, GK_QUERIES, count, 1, value_width, 1);
    }
    for (int j = 0; j < GK_QUERIES; j++) {
      if (total[j] == 0) peak[j] = 0, total[j] = 1;
      factor[j] = 1 / total[j];
    }
    for (int64_t row = 0; row < value_width; row++, result += GK_QUERIES)
      GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) result[j] *= factor[j];
    queries += width * GK_QUERIES, noise += has_noise * 3 * GK_QUERIES;
    ends += GK_QUERIES, peak += GK_QUERIES, total += GK_QUERIES;
  }
}
