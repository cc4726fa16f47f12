/* The exponent's bias goes from 15 to 127. A subnormal is a count of 2^-24. */
GK_INLINE float gk_from_float16(uint16_t bits) {
  const int32_t size = bits & 0x7fff;
  const uint32_t normal = ((uint32_t)size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = gk_bits_f32((float)size * (1.0f / 16777216.0f));
  return gk_from_bits_f32((size < 0x400 ? subnormal : normal) | (uint32_t)(bits & 0x8000) << 16);
}
