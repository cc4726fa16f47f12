/* To the nearest, and a tie to the even one. Adding a half rounds to a count of 2^-24, which is a subnormal's bits. */
GK_INLINE uint16_t gk_to_float16(float x) {
  const uint32_t bits = gk_bits_f32(x), size = bits & 0x7fffffffu;
  const uint32_t normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  const uint32_t subnormal = gk_bits_f32(gk_from_bits_f32(size) + 0.5f) - (126u << 23);
  const uint32_t found = size > 0x7f800000u ? 0x7e00u : size >= 143u << 23 ? 0x7c00u : size < 113u << 23 ? subnormal : normal;
  return (uint16_t)(found | (bits >> 16 & 0x8000u));
}
