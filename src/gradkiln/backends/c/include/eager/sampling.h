/* Layers that read a few neighbours for each result. An item is one plane. */

/* A sparse matrix times a plane of `length` rows of `width`. Result row j has the terms from starts[j] to the next. */
typedef struct {
    real *result;
    const real *x, *weights;
    const whole *starts, *neighbours;
    whole length, size, width;
} resampling;

KERNEL(resample, resampling) {
    const whole width = f->width, size = f->size, *starts = f->starts, *neighbours = f->neighbours;
    const real *x = f->x + item * f->length * width, *weights = f->weights;
    real *result = f->result + item * size * width;
    if (width == 1) {
        for (whole row = 0; row < size; row++) {
            real total = 0;
            GK_ROLLED for (whole term = starts[row]; term < starts[row + 1]; term++) {
                GK_IN_ORDER;
                total += x[neighbours[term]] * weights[term];
            }
            result[row] = total;
        }
        return;
    }
    memset(result, 0, size * width * sizeof(real));
    for (whole row = 0; row < size; row++, result += width) {
        for (whole term = starts[row]; term < starts[row + 1]; term++) {
            const real *neighbour = x + neighbours[term] * width, weight = weights[term];
            GK_INDEPENDENT for (whole i = 0; i < width; i++) result[i] += neighbour[i] * weight;
        }
    }
}

/* A window is the `taps` offsets from its corner. `winners` has the place in the plane of each window's maximum. */
typedef struct {
    real *result;
    const real *given;
    int32_t *winners;
    const whole *corners, *offsets;
    whole plane, windows, taps;
} pooling;

KERNEL(max_pool, pooling) {
    const whole windows = f->windows, *corners = f->corners;
    const real *x = f->given + item * f->plane;
    real *result = f->result + item * windows;
    int32_t *winners = f->winners + item * windows;
    for (whole i = 0; i < windows; i++) result[i] = x[winners[i] = corners[i]];
    for (whole tap = 1; tap < f->taps; tap++) {
        const whole offset = f->offsets[tap];
        GK_INDEPENDENT for (whole i = 0; i < windows; i++) {
            const int32_t place = corners[i] + offset, earlier = winners[i];
            const real value = x[place], best = result[i];
            const int wins = !(value <= best) & (best == best); /* The first NaN wins, or else the first maximum. */
            winners[i] = earlier + (-wins & (place - earlier));
            result[i] = gk_blend_TYPE(wins, value, best);
        }
    }
}

KERNEL(max_pool_backward, pooling) {
    real *result = f->result + item * f->plane;
    memset(result, 0, f->plane * sizeof(real));
    for (whole i = item * f->windows; i < (item + 1) * f->windows; i++) result[f->winners[i]] += f->given[i];
}
