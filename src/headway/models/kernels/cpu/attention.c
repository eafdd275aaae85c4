/* Attention over a prefix tree, and its gradient. It computes in float32, and keeps no scores. */

#include <math.h>

#include "tiles.h"

#define QUERIES 24 /* that attend together */
#define KEYS 192   /* and the most keys that they take in at once */

INLINE void product_tile(matrix out, matrix a, panels b, int64_t rows, int64_t depth, int columns, int adds) {
    tile sums;
    EACH(r, ROWS) EACH(v, columns / LANES)
        sums[r][v] = adds ? load_floats(from(out, MIN(r, rows - 1), v * LANES).at) : (reals){0};
    accumulate(sums, 0, a, b, rows, depth, columns);
    EACH(r, ROWS) EACH(v, columns / LANES) store_floats(from(out, MIN(r, rows - 1), v * LANES).at, sums[r][v]);
}

/* out = a · b, or out += that. `out` lies by rows. */
static __attribute__((noinline, noclone)) void product(float *at, int64_t stride, matrix a, panels b, int64_t rows,
                                                       int64_t depth, int64_t columns, int adds) {
#define TILE(i, j, width) product_tile(from(by_rows(at, stride), i, j), from(a, i, 0), from_panel(b, 0, j), rows - i, depth, width, adds)
    EACH_TILE(rows, columns, TILE)
#undef TILE
}

/* One layer's attention. A query at place p sees key j if j <= p < ends[j]. */
typedef struct {
    const number *query;              /* [queries, heads, width] */
    const float *keys, *values;       /* [key_heads, length, width]; length is a multiple of PANEL */
    const float *keys_t, *values_t;   /* [key_heads, length / PANEL, width, PANEL] */
    const int32_t *places;            /* [queries], rising */
    const int32_t *ends, *panel_ends; /* [length], and the largest in each panel */
    number *out;                      /* as query */
    float *log_totals;                /* [heads, queries]: the log of each softmax's denominator */
    int64_t queries, heads, key_heads, length, width, threads;
    float scale;
} attention;

INLINE panels as_rows(const attention *a, const float *at) { return (panels){at, a->width, PANEL}; }
INLINE panels as_columns(const attention *a, const float *at) { return (panels){at, PANEL, a->width * PANEL}; }

/* Move `start` on to the next panel that one of these queries sees, and return how many keys to take from there, or 0. */
INLINE int64_t next_keys(const attention *a, int64_t first, int64_t count, int64_t *start) {
    int64_t low = a->places[first], high = a->places[first + count - 1], keys = 0;
    while (*start <= high && a->panel_ends[*start / PANEL] <= low) *start += PANEL;
    while (keys < KEYS && *start + keys <= high && a->panel_ends[(*start + keys) / PANEL] > low) keys += PANEL;
    return keys;
}

/* Return a query's scores for the keys from j on, with -inf for those that it does not see. */
INLINE reals visible(const int32_t *all_ends, const float *scores, int32_t place, int32_t j) {
    ints ends;
    memcpy(&ends, all_ends + j, sizeof ends);
    return pick((j + lane_numbers() <= place) & (place < ends), load_floats(scores), (reals){0} - INFINITY);
}

/* Copy one head's rows for some queries, times a factor. */
INLINE void gather(const attention *a, float *to, const number *all, int64_t head, int64_t first, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t k = 0; k < a->width; k += LANES) {
            const number *at = all + ((first + i) * a->heads + head) * a->width + k;
            __builtin_prefetch(at + QUERIES * a->heads * a->width, 0, 2);
            store_floats(to + i * a->width + k, factor * load(at));
        }
}

/* Copy one head's row for a query back, times a factor. */
INLINE void put_back(const attention *a, number *all, const float *row, int64_t head, int64_t query, float factor) {
    for (int64_t k = 0; k < a->width; k += LANES) store(all + (query * a->heads + head) * a->width + k, factor * load_floats(row + k));
}

void attend(const attention *a) {
    int64_t width = a->width, blocks = (a->queries + QUERIES - 1) / QUERIES;
#pragma omp parallel for num_threads(a->threads) schedule(dynamic, 4)
    for (int64_t job = 0; job < a->heads * blocks; job++) {
        int64_t head = job / blocks, first = job % blocks * QUERIES, count = MIN(QUERIES, a->queries - first);
        int64_t own = head / (a->heads / a->key_heads) * a->length * width;
        const int32_t *ends = a->ends;
        float query[QUERIES * width], peaks[QUERIES];
        float sums[QUERIES * width] __attribute__((aligned(64))), scores[QUERIES * KEYS] __attribute__((aligned(64)));
        reals totals[QUERIES] = {0};
        gather(a, query, a->query, head, first, count, a->scale);
        memset(sums, 0, sizeof sums);
        EACH(i, QUERIES) peaks[i] = -3e38f;
        for (int64_t start = 0, keys; (keys = next_keys(a, first, count, &start)); start += keys) {
            int64_t at = own + start * width;
            product(scores, KEYS, by_rows(query, width), as_columns(a, a->keys_t + at), count, width, keys, 0);
            for (int64_t i = 0; i < count; i++) {
                float *row = scores + i * KEYS;
                int32_t place = a->places[first + i];
                reals highest = (reals){0} + peaks[i], sum = totals[i];
                for (int64_t j = 0; j < keys; j += LANES) {
                    store_floats(row + j, visible(ends, row + j, place, start + j));
                    highest = larger(highest, load_floats(row + j));
                }
                float peak = largest(highest);
                if (peak > peaks[i]) {
                    reals fade = decay((reals){0} + (peaks[i] - peak));
                    for (int64_t k = i * width; k < (i + 1) * width; k += LANES) store_floats(sums + k, fade * load_floats(sums + k));
                    sum *= fade;
                    peaks[i] = peak;
                }
                for (int64_t j = 0; j < keys; j += LANES) {
                    store_floats(row + j, decay(load_floats(row + j) - peak));
                    sum += load_floats(row + j);
                }
                totals[i] = sum;
            }
            product(sums, width, by_rows(scores, KEYS), as_rows(a, a->values + at), count, keys, width, 1);
        }
        for (int64_t i = 0; i < count; i++) {
            put_back(a, a->out, sums + i * width, head, first + i, 1 / total(totals[i]));
            a->log_totals[head * a->queries + first + i] = peaks[i] + logf(total(totals[i]));
        }
    }
}

/* The gradients of the keys and values are [heads, length, width], so that no two threads share a sum. */
void attend_backward(const attention *a, const number *grad_out, number *grad_query, float *grad_keys, float *grad_values) {
    int64_t width = a->width, size = a->length * width;
#pragma omp parallel for num_threads(a->threads) schedule(dynamic)
    for (int64_t head = 0; head < a->heads; head++) {
        memset(grad_keys + head * size, 0, size * sizeof(float));
        memset(grad_values + head * size, 0, size * sizeof(float));
        for (int64_t first = 0; first < a->queries; first += QUERIES) {
            int64_t count = MIN(QUERIES, a->queries - first), own = head / (a->heads / a->key_heads) * size;
            const int32_t *ends = a->ends;
            float rows[3][QUERIES * width] __attribute__((aligned(64))), *query = rows[0], *grad = rows[1], *sums = rows[2];
            float weights[QUERIES * KEYS] __attribute__((aligned(64))), slopes[QUERIES * KEYS] __attribute__((aligned(64)));
            float means[QUERIES];
            gather(a, query, a->query, head, first, count, a->scale);
            gather(a, grad, grad_out, head, first, count, 1);
            gather(a, sums, a->out, head, first, count, 1);
            for (int64_t i = 0; i < count; i++) {
                reals dot = {0};
                for (int64_t k = i * width; k < (i + 1) * width; k += LANES) dot += load_floats(grad + k) * load_floats(sums + k);
                means[i] = total(dot);
            }
            memset(sums, 0, sizeof rows[2]);
            for (int64_t start = 0, keys; (keys = next_keys(a, first, count, &start)); start += keys) {
                int64_t at = own + start * width, to = head * size + start * width;
                product(weights, KEYS, by_rows(query, width), as_columns(a, a->keys_t + at), count, width, keys, 0);
                product(slopes, KEYS, by_rows(grad, width), as_columns(a, a->values_t + at), count, width, keys, 0);
                for (int64_t i = 0; i < count; i++) {
                    int32_t place = a->places[first + i];
                    float log_total = a->log_totals[head * a->queries + first + i];
                    for (int64_t j = i * KEYS; j < i * KEYS + keys; j += LANES) {
                        reals weight = decay(visible(ends, weights + j, place, start + j - i * KEYS) - log_total);
                        store_floats(weights + j, weight);
                        store_floats(slopes + j, weight * (load_floats(slopes + j) - means[i]));
                    }
                }
                product(sums, width, by_rows(slopes, KEYS), as_rows(a, a->keys + at), count, keys, width, 1);
                product(grad_keys + to, width, by_columns(slopes, KEYS), as_rows(a, query), keys, count, width, 1);
                product(grad_values + to, width, by_columns(weights, KEYS), as_rows(a, grad), keys, count, width, 1);
            }
            for (int64_t i = 0; i < count; i++) put_back(a, grad_query, sums + i * width, head, first + i, a->scale);
        }
    }
}
