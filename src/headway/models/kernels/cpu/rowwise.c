/* What a model does to each token's row by itself. torch makes several passes over memory for each, and rounds after each.
 * All tensors are contiguous, and a row's width is a multiple of LANES. */

#include <math.h>

#include "vectors.h"

/* A second thread costs more than it saves on a few rows. */
#define EACH_ROW(at) \
    _Pragma("omp parallel for num_threads(threads) schedule(static) if (rows * width > 32768)") \
    for (int64_t at = 0; at < rows * width; at += width)
#define ALONG(k) for (int64_t k = 0; k < width; k += LANES)

INLINE float inverse_rms(const number *x, int64_t width, float epsilon) {
    reals squares = {0};
    ALONG(k) squares += load(x + k) * load(x + k);
    return 1 / sqrtf(total(squares) / width + epsilon);
}

void norm(number *out, const number *x, const number *weight, int64_t rows, int64_t width, int64_t threads, float epsilon) {
    EACH_ROW(at) {
        float factor = inverse_rms(x + at, width, epsilon);
        ALONG(k) store(out + at + k, load(x + at + k) * factor * load(weight + k));
    }
}

void norm_backward(number *grad_x, const number *grad, const number *x, const number *weight, int64_t rows, int64_t width,
                   int64_t threads, float epsilon) {
    EACH_ROW(at) {
        float factor = inverse_rms(x + at, width, epsilon);
        reals dot = {0};
        ALONG(k) dot += load(grad + at + k) * load(weight + k) * load(x + at + k);
        float along_x = total(dot) / width * factor * factor;
        ALONG(k) store(grad_x + at + k, (load(grad + at + k) * load(weight + k) - load(x + at + k) * along_x) * factor);
    }
}

INLINE reals sigmoid(reals x) {
    reals small = decay(pick(x > 0, -x, x));
    return pick(x > 0, (reals){0} + 1, small) / (1 + small);
}

/* out = silu(gate) * up. The inputs' rows begin `stride` numbers apart, since decoding computes both in one product. */
void swiglu(number *out, const number *gate, const number *up, int64_t stride, int64_t rows, int64_t width, int64_t threads) {
    EACH_ROW(at) {
        int64_t from = at / width * stride;
        ALONG(k) store(out + at + k, load(gate + from + k) * sigmoid(load(gate + from + k)) * load(up + from + k));
    }
}

void swiglu_backward(number *grad_gate, number *grad_up, const number *grad, const number *gate, const number *up,
                     int64_t rows, int64_t width, int64_t threads) {
    EACH_ROW(at) ALONG(k) {
        reals x = load(gate + at + k), open = sigmoid(x), passed = load(grad + at + k) * open;
        store(grad_gate + at + k, passed * load(up + at + k) * (1 + x * (1 - open)));
        store(grad_up + at + k, passed * x);
    }
}

/* The rotary embedding, which turns each head's first half against its second, or else its transpose, for the gradient.
 * x is [rows, width], and the cosines and sines are [rows, head_width]. */
void rotate(number *out, const number *x, const number *cosines, const number *sines, int64_t head_width, int64_t transposed,
            int64_t rows, int64_t width, int64_t threads) {
    int64_t half = head_width / 2;
    EACH_ROW(at) {
        const number *cosine = cosines + at / width * head_width, *sine = sines + at / width * head_width;
        for (int64_t head = at; head < at + width; head += head_width)
            for (int64_t k = 0; k < half; k += LANES) {
                reals first = load(x + head + k), second = load(x + head + half + k);
                reals to_first = -load(sine + k), to_second = load(sine + half + k);
                store(out + head + k, first * load(cosine + k) + second * (transposed ? to_second : to_first));
                store(out + head + half + k, second * load(cosine + half + k) + first * (transposed ? to_first : to_second));
            }
    }
}

typedef struct { float scale, softcap, inverse_temperature; } logit_rule; /* a soft cap of 0 means none */

INLINE reals share_of_cap(reals raw, logit_rule rule) { return 2 * sigmoid(raw * (2 * rule.scale / rule.softcap)) - 1; }

INLINE reals logit(reals raw, logit_rule rule) {
    reals x = (rule.softcap ? share_of_cap(raw, rule) * rule.softcap : raw * rule.scale) * rule.inverse_temperature;
    __asm__("" : "+v"(x)); /* rounded here, and not fused into a subtraction, so that the peak less itself is 0 */
    return x;
}

/* Give each row's log-prob of its target, and its entropy. `raw`, the output layer's result, is overwritten with
 * −∂ log-prob / ∂ raw, without the factor scale / temperature. */
void logprobs(float *logprobs, float *entropies, number *raw, const int64_t *targets, int64_t rows, int64_t width,
              int64_t threads, float scale, float softcap, float temperature) {
    logit_rule rule = {scale, softcap, 1 / temperature};
    EACH_ROW(at) {
        int64_t row = at / width, target = targets[row];
        reals highest = (reals){0} - INFINITY, weights = {0}, weighted = {0};
        ALONG(k) highest = larger(highest, logit(load(raw + at + k), rule));
        float peak = largest(highest);
        ALONG(k) {
            reals below = logit(load(raw + at + k), rule) - peak, weight = decay(below);
            weights += weight;
            weighted += pick(weight > 0, weight * below, (reals){0});
        }
        float log_total = logf(total(weights));
        logprobs[row] = logit(load(raw + at + target - target % LANES), rule)[target % LANES] - peak - log_total;
        entropies[row] = log_total - total(weighted) / total(weights);
        reals at_target = (reals){0} + expm1f(logprobs[row]); /* p − 1 */
        ALONG(k) {
            reals x = load(raw + at + k), gradient = decay(logit(x, rule) - peak - log_total);
            gradient = pick(lane_numbers() == (int32_t)(target - k), at_target, gradient);
            store(raw + at + k, softcap ? gradient * (1 - share_of_cap(x, rule) * share_of_cap(x, rule)) : gradient);
        }
    }
}
