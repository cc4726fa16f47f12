/* As `Rounding` in primitives/quantized/rounding.py. */
enum { GK_ROUND_NEVER, GK_ROUND_TWICE, GK_ROUND_AWAY, GK_ROUND_EVEN };

/* `scaling` has a multiplier for each of `scales` channels, and then a shift for each. One pair may serve all. */
typedef struct {
  const int32_t *bias, *scaling;
  int32_t scales, rounding, zero, low, high;
} gk_integer_output;

/* sum * multiplier / 2^shift, rounded and then held between low and high. */
GK_INLINE int32_t gk_integer_rescale(int32_t sum, int32_t multiplier, int32_t shift, int32_t rounding, int32_t low,
                                     int32_t high) {
  const int64_t twice = rounding == GK_ROUND_TWICE, even = rounding == GK_ROUND_EVEN;
  const int64_t is_long = twice & (int64_t)(shift > 31), first = 31 & -is_long, second = shift - first;
  const int64_t value = ((int64_t)sum * multiplier + (is_long << 30)) >> first;
  const int64_t away = is_long | (int64_t)(rounding == GK_ROUND_AWAY);
  const int64_t tie_goes_down = (away & (value >> 63)) | (even & ~(value >> second));
  const int64_t rounded = (((value - tie_goes_down) >> (second - 1)) + 1) >> 1;
  const int64_t raised = rounded < low ? low : rounded;
  return (int32_t)(raised > high ? high : raised);
}

#if !defined(GK_INTEGER_VECTORS)
GK_FUNCTION int32_t gk_integer_rescale_slowly(int32_t sum, int32_t multiplier, int32_t shift, int32_t rounding) {
  return gk_integer_rescale(sum, multiplier, shift, rounding, -256, 256);
}
#endif

/* The last three are constants. `is_whole` says that the results may be any int8. */
GK_INLINE void gk_integer_store(const uint32_t *GK_RESTRICT sums, uint8_t *GK_RESTRICT y, int32_t channel,
                                int32_t count, const gk_integer_output *output, int32_t step, int32_t rounding,
                                int is_whole) {
  const int32_t *GK_RESTRICT bias = output->bias + channel;
  const int32_t *GK_RESTRICT multipliers = output->scaling + channel * step;
  const int32_t *GK_RESTRICT shifts = multipliers + output->scales;
  const int32_t zero = output->zero, low = output->low - zero, high = output->high - zero;
  (void)is_whole;
  for (const uint32_t *const end = sums + count; sums != end; multipliers += step, shifts += step) {
    const int32_t sum = (int32_t)(*sums++ + (uint32_t)*bias++), multiplier = *multipliers, shift = *shifts;
#if defined(GK_INTEGER_VECTORS)
    *y++ = (uint8_t)(gk_integer_rescale(sum, multiplier, shift, rounding, low, high) + zero);
#else
    /* The same, with no 64-bit shift for the usual scales. */
    int32_t value;
    if (rounding == GK_ROUND_TWICE && shift > 31) {
      value = (int32_t)(((int64_t)sum * multiplier + (1 << 30)) >> 31);
      value = (((value + (value >> 31)) >> (shift - 32)) + 1) >> 1;
    } else if (rounding != GK_ROUND_TWICE && shift > 33) {
      const int64_t product = (int64_t)sum * multiplier;
      value = (int32_t)(product >> 32) | ((uint32_t)product != 0); /* The last bit tells a near tie from a tie. */
      value -= rounding == GK_ROUND_AWAY ? value < 0 : ~(value >> (shift - 32)) & 1;
      value = ((value >> (shift - 33)) + 1) >> 1;
    } else {
      value = gk_integer_rescale_slowly(sum, multiplier, shift, rounding);
    }
#if defined(GK_INTEGER_DSP)
    if (is_whole) {
      __asm__("ssat %0, #8, %1" : "=r"(value) : "r"(value + zero));
      *y++ = (uint8_t)value;
      continue;
    }
#endif
    value = value < low ? low : value;
    *y++ = (uint8_t)(gk_integer_least_i32(value, high) + zero);
#endif
  }
}

/* Write the results of `count` channels, from element `at` of `y` on: bytes, or if nothing is rounded int32. */
GK_FUNCTION void GK_NAME(const uint32_t *GK_RESTRICT sums, void *y, size_t at, int32_t channel, int32_t count,
                         const gk_integer_output *output) {
  const int32_t rounding = output->rounding;
  if (rounding == GK_ROUND_NEVER) {
    const int32_t *GK_RESTRICT bias = output->bias + channel;
    uint8_t *GK_RESTRICT bytes = (uint8_t *)y + sizeof *sums * at;
    for (size_t c = 0; c < (size_t)count; c++) {
      const uint32_t sum = sums[c] + (uint32_t)bias[c];
      memcpy(bytes + sizeof sum * c, &sum, sizeof sum);
    }
  } else if (output->scales == 1) {
    gk_integer_store(sums, (uint8_t *)y + at, channel, count, output, 0, rounding, 0);
#if defined(GK_INTEGER_DSP)
  } else if (rounding == GK_ROUND_TWICE && output->low == -128 && output->high == 127) {
    gk_integer_store(sums, (uint8_t *)y + at, channel, count, output, 1, GK_ROUND_TWICE, 1);
  } else if (rounding == GK_ROUND_EVEN && output->low == -128 && output->high == 127) {
    gk_integer_store(sums, (uint8_t *)y + at, channel, count, output, 1, GK_ROUND_EVEN, 1);
#endif
  } else {
    gk_integer_store(sums, (uint8_t *)y + at, channel, count, output, 1, rounding, 0);
  }
}
