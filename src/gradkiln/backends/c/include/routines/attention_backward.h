/* The cotangents for attention_forward.h, which describes an item. Each has sums of its own for the keys and values.
   A query's `statistics` are its peak, the reciprocal of its total, and its result times its cotangent.
   The queries and the cotangent come a second time as rows of whole vectors. */
GK_FUNCTION void GK_NAME(const GK_T *queries, const GK_T *all_keys, const GK_T *all_values, const GK_T *masks,
                         const int32_t *ends, const uint64_t *noise, const int64_t *places, const GK_T *cotangent,
                         const GK_T *statistics, const GK_T *query_rows, const GK_T *cotangent_rows, GK_T *of_queries,
                         GK_T *of_all_keys, GK_T *of_all_values, int64_t items, int64_t blocks, int64_t length,
                         int64_t width, int64_t value_width, int64_t mask_lanes, int64_t has_noise) {
  const GK_T hidden = -(GK_T)INFINITY;
  const int64_t key_row = (width + 15) / 16 * 16, value_row = (value_width + 15) / 16 * 16;
  GK_T weights[GK_KEYS * GK_QUERIES], slopes[GK_KEYS * GK_QUERIES], kept[GK_QUERIES];
  for (int j = 0; j < GK_QUERIES; j++) kept[j] = 1;
  for (int64_t block = 0; block < items * blocks; block++) {
    const int64_t item = block / blocks, *place = places + item * 3;
    const GK_T *keys = all_keys + place[0] * length * width, *values = all_values + place[0] * length * value_width;
    const GK_T *mask = masks + (mask_lanes > 1 ? place[1] * blocks + block % blocks : place[1]) * length * mask_lanes;
    GK_T *of_keys = of_all_keys + item * length * key_row, *of_values = of_all_values + item * length * value_row;
    int64_t end = place[2] ? 0 : length;
    for (int j = 0; j < GK_QUERIES; j++) end = ends[j] > end ? ends[j] : end;
    if (block % blocks == 0) {
      memset(of_keys, 0, (size_t)(length * key_row) * GK_SIZE);
      memset(of_values, 0, (size_t)(length * value_row) * GK_SIZE);
    }
    memset(of_queries, 0, (size_t)(width * GK_QUERIES) * GK_SIZE);
    for (int64_t first = 0; first < end; first += GK_KEYS) {
      const int64_t count = end - first < GK_KEYS ? end - first : GK_KEYS;
      if (!gk_attention_scores_GK_S(weights, queries, keys, mask, ends, first, count, width, mask_lanes, (int)place[2]))
        continue;
      gk_small_product_GK_S(slopes, values + first * value_width, cotangent, count, GK_QUERIES, value_width, value_width, 1, 0);
      for (int64_t key = 0; key < count; key++) {
        GK_T *weight = weights + key * GK_QUERIES, *slope = slopes + key * GK_QUERIES;
        if (has_noise) gk_attention_dropout_GK_S(kept, noise, first + key);
        GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) {
          const GK_T score = weight[j], share = gk_exp_GK_S(score - statistics[j]) * statistics[GK_QUERIES + j];
          const GK_T found = share * (slope[j] * kept[j] - statistics[2 * GK_QUERIES + j]);
          slope[j] = score == hidden ? 0 : found;
          weight[j] = share * kept[j];
        }
      }
      gk_small_product_GK_S(of_values + first * value_row, weights, cotangent_rows, count, value_row, GK_QUERIES, GK_QUERIES, 1, 1);
      gk_small_product_GK_S(of_keys + first * key_row, slopes, query_rows, count, key_row, GK_QUERIES, GK_QUERIES, 1, 1);
      gk_small_product_GK_S(of_queries, keys + first * width, slopes, width, GK_QUERIES, count, 1, width, 1);
    }
    queries += width * GK_QUERIES, of_queries += width * GK_QUERIES, query_rows += key_row * GK_QUERIES;
    cotangent += value_width * GK_QUERIES, cotangent_rows += value_row * GK_QUERIES;
    ends += GK_QUERIES, statistics += 3 * GK_QUERIES, noise += has_noise * 3 * GK_QUERIES;
  }
}
