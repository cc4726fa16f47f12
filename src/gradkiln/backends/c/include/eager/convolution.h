/* Direct convolution. eager/convolution.py describes the grid on which it works.
   An item is one band of the grid's rows, for one share of the output channels. */
enum { tile_channels = GK_REGISTERS / 4, tile_width = 3, pass_terms = 512 };

/* Point (row, column) of an image's grid is element (top + row * row_step, left + column * column_step). */
typedef struct {
    whole top, left, row_step, column_step;
} placement;

typedef struct {
    real *inputs, *outputs, *weights;
    const whole *weight_offsets; /* Of each term, from its output channel's first weight. */
    whole weight_step;           /* From one output channel to the next. */
    real *scratch;
    const placement *phases, *output_place;
    const whole *offsets; /* Of each term in the copied planes. */
    whole images, input_channels, input_height, input_width, output_channels, output_height, output_width;
    whole rows, pitch, band, halo, plane, phase_count, terms, shares, share, scratch_size;
} convolution;

/* Copies `count` rows of the grid, from `first` on, out of one channel or back into it. Skips what lies outside. */
GK_INLINE void copy_rows(const convolution *f, real *grid, real *channel, whole channels, whole height, whole width,
                         const placement *place, whole first, whole count, int is_back) {
    const whole step = place->column_step, skipped = place->left < 0 ? (step - 1 - place->left) / step : 0;
    const whole columns = least(f->pitch, (width - place->left + step - 1) / step) - skipped;
    count = least(count, f->images * f->rows - first);
    for (whole image = first / f->rows, row = first % f->rows; count-- > 0; grid += f->pitch) {
        const whole y = place->top + row * place->row_step;
        if (y >= 0 && y < height) {
            real *dense = channel + (image * channels * height + y) * width + place->left + skipped * step;
            real *to = is_back ? dense : grid + skipped, *from = is_back ? grid + skipped : dense;
            if (step == 1 && columns >= narrow_lanes) {
                /* Rows are short. The last piece overlaps the one before it, which saves a loop over the rest. */
                GK_ROLLED for (whole i = 0; i < columns - narrow_lanes; i += narrow_lanes) {
                    GK_IN_ORDER;
                    memcpy(to + i, from + i, sizeof(narrow));
                }
                memcpy(to + columns - narrow_lanes, from + columns - narrow_lanes, sizeof(narrow));
            } else {
                for (whole i = 0; i < columns; i++) to[is_back ? i * step : i] = from[is_back ? i : i * step];
            }
        }
        if (++row == f->rows) row = 0, image++;
    }
}

/* Fills the planes of a band's inputs. The `tile_channels` planes behind them are for outputs. */
GK_FUNCTION real *copy_inputs(const convolution *f, real *planes, whole first) {
    for (whole channel = 0; channel < f->input_channels; channel++) {
        for (whole phase = 0; phase < f->phase_count; phase++, planes += f->plane) {
            memset(planes, 0, f->plane * sizeof(real));
            copy_rows(f, planes, f->inputs + channel * f->input_height * f->input_width, f->input_channels,
                      f->input_height, f->input_width, f->phases + phase, first, f->band + f->halo, 0);
        }
    }
    return planes;
}

GK_INLINE void copy_outputs(const convolution *f, real *planes, whole channel, whole first, int is_back) {
    for (const whole end = least(channel + tile_channels, f->output_channels); channel < end; channel++) {
        copy_rows(f, planes, f->outputs + channel * f->output_height * f->output_width, f->output_channels,
                  f->output_height, f->output_width, f->output_place, first, f->band, is_back);
        planes += f->plane;
    }
}

/* A tile is three vectors for each channel. They have names, since GCC would keep an array of them in memory. */
#if GK_REGISTERS >= 32
#define EACH_CHANNEL(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)
#else
#define EACH_CHANNEL(DO) DO(0) DO(1) DO(2) DO(3)
#endif
#define DECLARE_SUMS(c) vector first##c = {0}, second##c = {0}, third##c = {0};
#define LOAD_POINTS(a, b, c) vector first, second, third, factor; \
    GK_LOAD(TYPE, first, a), GK_LOAD(TYPE, second, b), GK_LOAD(TYPE, third, c); \
    GK_HOLD(first); GK_HOLD(second); GK_HOLD(third)
#define ADD_PRODUCTS(c) GK_MULTIPLY_ADD(TYPE, first##c, factor, first); \
    GK_MULTIPLY_ADD(TYPE, second##c, factor, second); GK_MULTIPLY_ADD(TYPE, third##c, factor, third);
#define EACH_SUM(c, DO) DO(first##c, c, 0); DO(second##c, c, 1); DO(third##c, c, 2);

/* Adds the terms from `start` to `end` to three vectors of points. Channels past the last repeat it. */
GK_FUNCTION void convolve_tile(const convolution *f, const real *inputs, real *outputs, whole channel, whole start,
                               whole end) {
    const whole *offsets = f->offsets, *weight_offsets = f->weight_offsets, plane = f->plane;
#define FIND_WEIGHTS(c) const real *weights##c = f->weights + least(channel + c, f->output_channels - 1) * f->weight_step;
#define ADD_TERM(c) GK_SPREAD(TYPE, factor, weights##c[place]); ADD_PRODUCTS(c)
#define ADD_EARLIER(sum, c, column) GK_ADD_FROM(TYPE, sum, outputs + c * plane + column * lanes)
#define STORE(sum, c, column) GK_STORE(TYPE, outputs + c * plane + column * lanes, sum)
#define FINISH(c) if (start) { EACH_SUM(c, ADD_EARLIER) } EACH_SUM(c, STORE)
    EACH_CHANNEL(FIND_WEIGHTS)
    EACH_CHANNEL(DECLARE_SUMS)
    GK_ROLLED for (whole term = start; term < end; term++) {
        const real *points = inputs + offsets[term];
        const whole place = weight_offsets[term];
        LOAD_POINTS(points, points + lanes, points + 2 * lanes);
        EACH_CHANNEL(ADD_TERM)
    }
    EACH_CHANNEL(FINISH)
}

/* Adds to `totals` the products of some planes of outputs with the inputs of three terms, from point `start` to `end`. */
GK_FUNCTION void weight_tile(const convolution *f, const real *inputs, const real *outputs, real *totals, whole channels,
                             whole term, whole start, whole end) {
    const whole plane = f->plane, terms = f->terms;
#define SHIFTED(column) inputs + f->offsets[least(term + column, terms - 1)]
#define ADD_POINTS(c) GK_LOAD(TYPE, factor, outputs + c * plane + point); GK_HOLD(factor); ADD_PRODUCTS(c)
#define ADD_TOTAL(sum, c, column) if (term + column < terms) totals[c * terms + term + column] += add_lanes(sum)
#define ADD_TOTALS(c) if (c < channels) { EACH_SUM(c, ADD_TOTAL) }
    const real *left = SHIFTED(0), *middle = SHIFTED(1), *right = SHIFTED(2);
    EACH_CHANNEL(DECLARE_SUMS)
    GK_ROLLED for (whole point = start; point < end; point += lanes) {
        LOAD_POINTS(left + point, middle + point, right + point);
        EACH_CHANNEL(ADD_POINTS)
    }
    EACH_CHANNEL(ADD_TOTALS)
}

#define EACH_TILE_OF_CHANNELS \
    const whole first = item / f->shares * f->band, points = least(f->band, f->images * f->rows - first) * f->pitch; \
    const whole lowest = item % f->shares * f->share, highest = least(lowest + f->share, f->output_channels); \
    real *inputs = f->scratch + thread * f->scratch_size, *outputs = copy_inputs(f, inputs, first); \
    for (whole channel = lowest; channel < highest; channel += tile_channels)

KERNEL(convolve, convolution) {
    EACH_TILE_OF_CHANNELS {
        for (whole start = 0; start < f->terms; start += pass_terms) {
            for (whole point = 0; point < points; point += tile_width * lanes) {
                convolve_tile(f, inputs + point, outputs + point, channel, start, least(start + pass_terms, f->terms));
            }
        }
        copy_outputs(f, outputs, channel, first, 1);
    }
}

/* `outputs` is the cotangent, and `weights` has zeros for each band's part of the gradient. */
KERNEL(convolve_for_weights, convolution) {
    EACH_TILE_OF_CHANNELS {
        real *totals = f->weights + (item / f->shares * f->output_channels + channel) * f->terms;
        memset(outputs, 0, tile_channels * f->plane * sizeof(real));
        copy_outputs(f, outputs, channel, first, 0);
        for (whole start = 0; start < points; start += pass_terms * lanes) {
            for (whole term = 0; term < f->terms; term += tile_width) {
                weight_tile(f, inputs, outputs, totals, least(tile_channels, highest - channel), term, start,
                            least(start + pass_terms * lanes, points));
            }
        }
    }
}
