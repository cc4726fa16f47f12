/* 2 to the power of 700, 0 or -700, whichever keeps the squares of doubles of this size far from both ends of their range. */
GK_INLINE GK_T GK_NAME(GK_T size) {
  const GK_T large = 5.260135901548374e210;
  return size < 1e-100 ? large : size > 1e100 ? 1 / large : 1;
}
