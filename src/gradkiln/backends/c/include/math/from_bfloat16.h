GK_INLINE float gk_from_bfloat16(uint16_t bits) { return gk_from_bits_f32((uint32_t)bits << 16); }
