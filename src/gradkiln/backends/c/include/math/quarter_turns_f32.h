/* a / (pi / 2) modulo 4, with 62 fractional bits, for any finite a >= 1 (Payne and Hanek's reduction).
   Only 96 bits of 2 / pi matter for one exponent. Blends and shifts pick them, since a table would not vectorise. */
GK_INLINE uint64_t gk_quarter_turns_f32(float a) {
  uint32_t exponent = (gk_bits_f32(a) >> 23) - 127u;
  uint32_t mantissa = (gk_bits_f32(a) & 0x7fffffu) | 0x800000u;
  uint32_t skip_two = (exponent >> 6) & 1u, skip_one = (exponent >> 5) & 1u, shift = exponent & 31u;
  /* The seven words are floor(2^199 * 2 / pi). */
  uint32_t w0 = gk_blend_u32(skip_two, 0x220a94feu, 0x00000051u);
  uint32_t w1 = gk_blend_u32(skip_two, 0x13abe8fau, 0x7cc1b727u);
  uint32_t w2 = gk_blend_u32(skip_two, 0x9a6ee06du, 0x220a94feu);
  uint32_t w3 = gk_blend_u32(skip_two, 0xb14acc9eu, 0x13abe8fau);
  uint32_t w4 = gk_blend_u32(skip_two, 0x21c820ffu, 0x9a6ee06du);
  w0 = gk_blend_u32(skip_one, w1, w0);
  w1 = gk_blend_u32(skip_one, w2, w1);
  w2 = gk_blend_u32(skip_one, w3, w2);
  w3 = gk_blend_u32(skip_one, w4, w3);
  w0 = (w0 << shift) | (w1 >> 1 >> (31u - shift));
  w1 = (w1 << shift) | (w2 >> 1 >> (31u - shift));
  w2 = (w2 << shift) | (w3 >> 1 >> (31u - shift));
  return ((uint64_t)(mantissa * w0) << 32) + (uint64_t)mantissa * w1 + (((uint64_t)mantissa * w2) >> 32);
}
