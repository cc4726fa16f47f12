/* Activations, and a cotangent times their slopes. An item is `chunk` elements. */
typedef struct {
    real *result;
    const real *x, *cotangent;
    whole size, chunk;
} activation;

#define EACH_ELEMENT(name, expression) KERNEL(name, activation) { \
    const whole start = item * f->chunk, count = least(f->chunk, f->size - start); \
    const real *inputs = f->x + start, *cotangent = f->cotangent + start; \
    real *result = f->result + start; \
    GK_INDEPENDENT for (whole i = 0; i < count; i++) { \
        const real x = inputs[i]; \
        result[i] = expression; \
    } \
}

static const real half = 0.5, root_half = 0.7071067811865476, root_two_over_pi = 0.7978845608028654, cubic = 0.044715;

GK_INLINE real normal_probability(real x) { return half * (1 + gk_erf_TYPE(x * root_half)); }
GK_INLINE real normal_density(real x) { return half * root_two_over_pi * gk_exp_TYPE(-half * x * x); }
GK_INLINE real estimated_erf(real x) { return gk_tanh_TYPE((x + x * x * x * cubic) * root_two_over_pi); }

GK_INLINE real gelu_tanh_slope(real x) {
    const real estimate = estimated_erf(x), outer = half * x * (1 - estimate * estimate) * root_two_over_pi;
    return half * (1 + estimate) + outer + outer * (3 * cubic) * x * x;
}

GK_INLINE real silu_slope(real x) {
    const real gate = gk_sigmoid_TYPE(x);
    return gate + x * (gate * (1 - gate));
}

GK_INLINE real unless_off(real x, real value) { return x <= 0 ? 0 : value; }

EACH_ELEMENT(relu, unless_off(x, x))
EACH_ELEMENT(relu_backward, unless_off(x, cotangent[i]))
EACH_ELEMENT(gelu, x * normal_probability(x))
EACH_ELEMENT(gelu_backward, cotangent[i] * (normal_probability(x) + x * normal_density(x)))
EACH_ELEMENT(gelu_tanh, x * half * (1 + estimated_erf(x)))
EACH_ELEMENT(gelu_tanh_backward, cotangent[i] * gelu_tanh_slope(x))
EACH_ELEMENT(silu, x * gk_sigmoid_TYPE(x))
EACH_ELEMENT(silu_backward, cotangent[i] * silu_slope(x))
