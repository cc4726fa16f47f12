/* To the nearest, and a tie to the even one. A NaN must not round to infinity. */
GK_INLINE uint16_t gk_to_bfloat16(float x) {
  const uint32_t bits = gk_bits_f32(x);
  return (uint16_t)((x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}
