/* x limited to [low, high]. NaN stays NaN. */
GK_INLINE float gk_saturate_f32(float x, float low, float high) {
  return gk_blend_f32(x < low, low, gk_blend_f32(x > high, high, x));
}
