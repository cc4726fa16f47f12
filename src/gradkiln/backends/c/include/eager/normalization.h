/* Normalisation. A variance is taken after subtracting the mean, so a large offset costs no precision. */
#define VALUE(at) at(x)
#define SQUARE(at) (at(x) - mean) * (at(x) - mean)
#define COTANGENT(at) at(cotangent)
#define MOMENT(at) at(cotangent) * (at(x) - mean)

GK_INLINE real inverse_deviation(real variance, real eps) { return 1 / (real)sqrt(variance + eps); }

/* With a weight for each channel. The input is rows of `length`, and row r is of channel r % channels.
   An item is the `rows` rows that share their statistics. */
typedef struct {
    real *result, *mean, *variance;
    const real *x, *weight, *bias, *eps, *cotangent;
    real *weight_parts, *bias_parts; /* One for each row. */
    whole length, channels, rows, item_step, row_step;
} by_channel;

#define EACH_ROW for (whole count = 0, row = item * f->item_step; count < f->rows; count++, row += f->row_step)

KERNEL(channel_norm, by_channel) {
    const whole length = f->length;
    double total = 0, squares = 0;
    EACH_ROW {
        const real *x = f->x + row * length;
        ADD_UP(total, length, VALUE);
    }
    const real mean = f->mean[item] = total / (f->rows * length);
    EACH_ROW {
        const real *x = f->x + row * length;
        ADD_UP(squares, length, SQUARE);
    }
    const real scale = inverse_deviation(f->variance[item] = squares / (f->rows * length), *f->eps);
    EACH_ROW {
        const real *x = f->x + row * length, weight = f->weight[row % f->channels], bias = f->bias[row % f->channels];
        real *result = f->result + row * length;
        GK_INDEPENDENT for (whole i = 0; i < length; i++) result[i] = (x[i] - mean) * scale * weight + bias;
    }
}

KERNEL(channel_norm_backward, by_channel) {
    const whole length = f->length;
    const real mean = f->mean[item], scale = inverse_deviation(f->variance[item], *f->eps);
    double total = 0, moment = 0;
    EACH_ROW {
        const real *x = f->x + row * length, *cotangent = f->cotangent + row * length;
        double own_total = 0, own_moment = 0;
        ADD_UP(own_total, length, COTANGENT);
        ADD_UP(own_moment, length, MOMENT);
        f->bias_parts[row] = own_total, f->weight_parts[row] = own_moment * scale;
        total += own_total * f->weight[row % f->channels], moment += own_moment * f->weight[row % f->channels];
    }
    const real shift = total / (f->rows * length), tilt = moment * scale / (f->rows * length);
    EACH_ROW {
        const real *x = f->x + row * length, *cotangent = f->cotangent + row * length;
        const real weight = f->weight[row % f->channels];
        real *result = f->result + row * length;
        GK_INDEPENDENT for (whole i = 0; i < length; i++) {
            result[i] = (cotangent[i] * weight - shift - (x[i] - mean) * scale * tilt) * scale;
        }
    }
}

/* With a weight for each element of a row, and statistics for each row. An item is `chunk` rows. */
typedef struct {
    real *result, *mean, *variance;
    const real *x, *weight, *bias, *eps, *cotangent;
    real *weight_parts, *bias_parts; /* A row of zeros for each item. */
    whole length, rows, chunk, centres;
} by_element;

KERNEL(row_norm, by_element) {
    const whole length = f->length;
    const real *weight = f->weight, *bias = f->bias;
    for (whole row = item * f->chunk; row < least(f->rows, (item + 1) * f->chunk); row++) {
        const real *x = f->x + row * length;
        real *result = f->result + row * length;
        double total = 0, squares = 0;
        if (f->centres) ADD_UP(total, length, VALUE);
        const real mean = f->mean[row] = total / length;
        ADD_UP(squares, length, SQUARE);
        const real scale = inverse_deviation(f->variance[row] = squares / length, *f->eps);
        GK_INDEPENDENT for (whole i = 0; i < length; i++) result[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    }
}

KERNEL(row_norm_backward, by_element) {
    const whole length = f->length;
    const real *weight = f->weight;
    real *weight_part = f->weight_parts + item * length, *bias_part = f->bias_parts + item * length;
    for (whole row = item * f->chunk; row < least(f->rows, (item + 1) * f->chunk); row++) {
        const real *x = f->x + row * length, *given = f->cotangent + row * length;
        const real mean = f->mean[row], scale = inverse_deviation(f->variance[row], *f->eps);
        real *cotangent = f->result + row * length; /* First that of the row before its weights, then that of x. */
        GK_INDEPENDENT for (whole i = 0; i < length; i++) {
            cotangent[i] = given[i] * weight[i];
            weight_part[i] += given[i] * ((x[i] - mean) * scale);
            bias_part[i] += given[i];
        }
        double total = 0, moment = 0;
        if (f->centres) ADD_UP(total, length, COTANGENT);
        ADD_UP(moment, length, MOMENT);
        const real shift = total / length, tilt = moment * scale / length;
        GK_INDEPENDENT for (whole i = 0; i < length; i++) {
            cotangent[i] = (cotangent[i] - shift - (x[i] - mean) * scale * tilt) * scale;
        }
    }
}
