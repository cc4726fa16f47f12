/* For each query, 1 if it keeps the weight of this key and otherwise 0. These are the draws of gk.random. */
GK_FUNCTION void GK_NAME(GK_T *GK_RESTRICT kept, const uint64_t *noise, int64_t key) {
  GK_INDEPENDENT for (int j = 0; j < GK_QUERIES; j++) {
    uint64_t word = noise[j] + noise[GK_QUERIES + j] * (uint64_t)key;
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
    word = (word ^ word >> 27) * 0x94D049BB133111EBu;
    kept[j] = (int32_t)(word >> 40) < (int32_t)noise[2 * GK_QUERIES + j] ? 1 : 0;
  }
}
