/* Kernels for decoding on a CPU, where torch's own spend more time starting than working. They are built for one model,
 * by defining HALF (1 for bfloat16, 0 for float32), WIDTH (of a head; a multiple of 16) and REPEATS (query heads for each
 * key head). A row's result depends neither on the other rows nor on the number of threads. */

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#define PARTS (WIDTH / LANES)

typedef float reals __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
#if HALF
typedef uint16_t number;
#else
typedef float number;
#endif

INLINE reals load(const number *from) {
    reals x;
    if (HALF) EACH(lane, LANES) x[lane] = ((union { uint32_t bits; float real; }){(uint32_t)from[lane] << 16}).real;
    else memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(number *to, reals x) {
    ints bits = (ints)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16 | (x != x); /* ties to even; NaN stays NaN */
    halves half = __builtin_convertvector(rounded, halves);
    memcpy(to, HALF ? (void *)&half : (void *)&x, LANES * sizeof(number));
}

INLINE reals pick(ints when, reals yes, reals no) { return (reals)((when & (ints)yes) | (~when & (ints)no)); }

/* exp(x) for x <= 0. */
INLINE reals decay(reals x) {
    ints gone = x < -87, n = __builtin_convertvector(pick(gone, (reals){0}, x) * 1.44269504f - 0.5f, ints);
    reals rest = x - __builtin_convertvector(n, reals) * 0.693147181f, series = (reals){0} + 1;
    EACH(term, 7) series = 1 + series * rest * (1.0f / (7 - term));
    return pick(gone, (reals){0}, series * (reals)((n + 127) << 23));
}

/* Return the sum of each of LANES vectors, in its own lane. */
INLINE reals totals(reals *x, ints lane) {
    EACH(round, __builtin_ctz(LANES))
        EACH(i, LANES >> (round + 1))
            x[i] = __builtin_shuffle(x[2 * i], x[2 * i + 1], 2 * lane) +
                   __builtin_shuffle(x[2 * i], x[2 * i + 1], 2 * lane + 1);
    return x[0];
}

/* A softmax-weighted sum of values under way, for the queries that share a key head. */
typedef struct { reals query[REPEATS][PARTS], sum[REPEATS][PARTS], weight[REPEATS]; float peak[REPEATS]; } running;

INLINE void take_in(running *run, const number *keys, const number *values, int64_t from, int64_t to) {
    ints lane;
    EACH(i, LANES) lane[i] = i;
    for (from = from < 0 ? 0 : from; from < to; from += LANES) {
        int count = to - from < LANES ? to - from : LANES;
        reals products[REPEATS][LANES], weights[REPEATS];
        for (int t = 0; t < LANES; t++) { /* lanes past the end repeat the first key, and get no weight */
            reals dots[REPEATS] = {0};
            EACH(i, PARTS) {
                reals key = load(keys + (from + (t < count ? t : 0)) * WIDTH + i * LANES);
                EACH(h, REPEATS) dots[h] += run->query[h][i] * key;
            }
            EACH(h, REPEATS) products[h][t] = dots[h];
        }
        EACH(h, REPEATS) {
            reals scores = totals(products[h], lane), peak = scores;
            EACH(round, __builtin_ctz(LANES)) {
                reals other = __builtin_shuffle(peak, lane ^ 1 << round);
                peak = pick(other > peak, other, peak);
            }
            if (peak[0] > run->peak[h]) {
                reals fade = decay(run->peak[h] - peak);
                run->peak[h] = peak[0];
                run->weight[h] *= fade;
                EACH(i, PARTS) run->sum[h][i] *= fade;
            }
            run->weight[h] += weights[h] = pick(lane < count, decay(scores - run->peak[h]), (reals){0});
        }
        for (int t = 0; t < count; t++)
            EACH(i, PARTS) {
                reals value = load(values + (from + t) * WIDTH + i * LANES);
                EACH(h, REPEATS) run->sum[h][i] += weights[h][t] * value;
            }
    }
}

/* Cache each row's new key and value, and attend to its pages. The caches are [pages, heads, page_size, WIDTH], and the
 * page table is [rows, table_width]. */
void attend(number *out, const number *query, const number *key, const number *value, number *keys, number *values,
            const int32_t *page_table, const int64_t *lengths, const int64_t *write_pages, const int64_t *write_offsets,
            int64_t rows, int64_t heads, int64_t page_size, int64_t table_width, int64_t window, int64_t threads,
            float scale) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4)
    for (int64_t job = 0; job < rows * heads; job++) {
        int64_t row = job % rows, head = job / rows, at = row * heads + head; /* neighbours read the same prompt */
        int64_t length = lengths[row], first = window && length > window ? length - window : 0;
        int64_t slot = ((write_pages[row] * heads + head) * page_size + write_offsets[row]) * WIDTH;
        memcpy(keys + slot, key + at * WIDTH, WIDTH * sizeof(number));
        memcpy(values + slot, value + at * WIDTH, WIDTH * sizeof(number));
        running run = {0};
        EACH(h, REPEATS) {
            run.peak[h] = -3e38f;
            EACH(i, PARTS) run.query[h][i] = scale * load(query + (at * REPEATS + h) * WIDTH + i * LANES);
        }
        for (int64_t start = first - first % page_size; start < length; start += page_size) {
            int64_t page = (page_table[row * table_width + start / page_size] * heads + head) * page_size * WIDTH;
            take_in(&run, keys + page, values + page, first - start, length - start < page_size ? length - start : page_size);
        }
        EACH(h, REPEATS) {
            float weight = 0;
            EACH(lane, LANES) weight += run.weight[h][lane];
            EACH(i, PARTS) store(out + (at * REPEATS + h) * WIDTH + i * LANES, run.sum[h][i] / weight);
        }
    }
}

#if HALF && defined(__AVX512BF16__) && !defined(__AMX_BF16__) /* with AMX, oneDNN's product is the faster */
#include <immintrin.h>

/* Turn a weight of [outputs, pairs], each pair two inputs, into panels: [outputs / 32, pairs, 32]. */
void pack(uint32_t *packed, const uint32_t *weight, int64_t pairs, int64_t outputs, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < outputs; column += 32)
        for (int64_t k = 0; k < pairs; k++)
            for (int j = 0; j < 32; j++) packed[column * pairs + 32 * k + j] = weight[(column + j) * pairs + k];
}

/* Up to 8 rows times a panel of 32 outputs. Meanwhile it fetches the next panel, `pace` bytes for each pair of inputs. */
INLINE void tile(int rows, number *out, const uint32_t *x, const uint32_t *panel, const float *bias, int64_t pairs,
                 int64_t outputs, const char *ahead, int64_t pace) {
    __m512 sums[8][2];
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++) sums[r][half] = _mm512_loadu_ps(bias + 16 * half);
    for (int64_t k = 0; k < pairs; k++) {
        __builtin_prefetch(ahead + k * pace, 0, 2);
        __builtin_prefetch(ahead + k * pace + pace / 2, 0, 2);
        for (int r = 0; r < rows; r++)
            for (int half = 0; half < 2; half++)
                sums[r][half] = _mm512_dpbf16_ps(sums[r][half], (__m512bh)_mm512_set1_epi32(x[r * pairs + k]),
                                                 (__m512bh)_mm512_loadu_si512(panel + 32 * k + 16 * half));
    }
    for (int r = 0; r < rows; r++)
        _mm512_storeu_si512(out + r * outputs, (__m512i)_mm512_cvtne2ps_pbh(sums[r][1], sums[r][0]));
}

/* out = x · weightᵀ + bias. x is [rows, pairs]. */
void multiply(number *out, const uint32_t *x, const uint32_t *packed, const float *bias, int64_t rows, int64_t pairs,
              int64_t outputs, int64_t threads) {
    int64_t passes = (rows + 7) / 8, pace = passes ? 128 / passes : 0;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < outputs; column += 32)
        for (int64_t pass = 0; pass < passes; pass++) {
            int64_t row = rows * pass / passes;
            const uint32_t *panel = packed + column * pairs;
            const char *ahead = (const char *)(panel + 32 * pairs) + pass * pairs * pace;
#define TILE(n) \
    case n: tile(n, out + row * outputs + column, x + row * pairs, panel, bias + column, pairs, outputs, ahead, pace); break;
            switch (rows * (pass + 1) / passes - row) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
        }
}
#endif
