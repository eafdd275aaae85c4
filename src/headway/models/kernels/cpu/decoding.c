/* Kernels for decoding on a CPU, where torch's own spend more time starting than working. They are built for one model,
 * by defining HALF, WIDTH (of a head; a multiple of 16) and REPEATS (query heads for each key head).
 * A row's result depends neither on the other rows nor on the number of threads. */

#include "vectors.h"

#define PARTS (WIDTH / LANES)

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

/* Meanwhile it fetches the keys and values that lie `ahead` numbers on. */
INLINE void take_in(running *run, const number *keys, const number *values, int64_t from, int64_t to, int64_t ahead) {
    ints lane = lane_numbers();
    for (from = from < 0 ? 0 : from; from < to; from += LANES) {
        int count = to - from < LANES ? to - from : LANES;
        reals products[REPEATS][LANES], weights[REPEATS];
        for (int t = 0; t < LANES; t++) { /* lanes past the end repeat the first key, and get no weight */
            reals dots[REPEATS] = {0};
            for (int line = 0; line < WIDTH; line += 64 / sizeof(number)) {
                __builtin_prefetch(keys + ahead + (from + t) * WIDTH + line);
                __builtin_prefetch(values + ahead + (from + t) * WIDTH + line);
            }
            EACH(i, PARTS) {
                reals key = load(keys + (from + (t < count ? t : 0)) * WIDTH + i * LANES);
                EACH(h, REPEATS) dots[h] += run->query[h][i] * key;
            }
            EACH(h, REPEATS) products[h][t] = dots[h];
        }
        EACH(h, REPEATS) {
            reals scores = totals(products[h], lane);
            float peak = largest(scores);
            if (peak > run->peak[h]) {
                reals fade = decay((reals){0} + (run->peak[h] - peak));
                run->peak[h] = peak;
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
            const int32_t *entry = page_table + row * table_width + start / page_size;
            int64_t page = (entry[0] * heads + head) * page_size * WIDTH;
            int64_t ahead = start + page_size < length ? (entry[1] - entry[0]) * heads * page_size * WIDTH : 0;
            take_in(&run, keys + page, values + page, first - start, MIN(length - start, page_size), ahead);
        }
        EACH(h, REPEATS)
            EACH(i, PARTS) store(out + (at * REPEATS + h) * WIDTH + i * LANES, run.sum[h][i] / total(run.weight[h]));
    }
}

/* Matrix products for a few rows, which read each weight once. */
#ifdef MULTIPLIES
#define PANEL (2 * LANES)          /* outputs that are computed together */
#define ROWS (LANES == 16 ? 8 : 6) /* and rows: as many as leave their sums in registers */
typedef float word;                /* one float32, or the bits of two bfloat16 numbers */

/* Turn a weight of [outputs, words] into panels: [outputs / PANEL, words, PANEL]. */
void pack(word *packed, const word *weight, int64_t words, int64_t outputs, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < outputs; column += PANEL)
        for (int64_t k = 0; k < words; k++)
            for (int j = 0; j < PANEL; j++) packed[column * words + PANEL * k + j] = weight[(column + j) * words + k];
}

/* Up to ROWS rows times a panel. Meanwhile it fetches the next panel, `pace` bytes for each word. */
INLINE void tile(int rows, number *out, const word *x, const word *panel, const float *bias, int64_t words,
                 int64_t outputs, const char *ahead, int64_t pace) {
    reals sums[8][2];
    EACH(r, rows) EACH(half, 2) memcpy(&sums[r][half], bias + LANES * half, sizeof(reals));
#pragma GCC unroll 2
    for (int64_t k = 0; k < words; k++, ahead += pace) {
        EACH(line, PANEL / 16) __builtin_prefetch(ahead + line * pace / 2, 0, 2);
        EACH(r, rows)
            EACH(half, 2)
                sums[r][half] = add_product(HALF, sums[r][half], x[r * words + k], load_floats(panel + PANEL * k + LANES * half));
    }
    EACH(r, rows) EACH(half, 2) store(out + r * outputs + LANES * half, sums[r][half]);
}

/* out = x · weightᵀ + bias. x is [rows, words]. */
void multiply(number *out, const word *x, const word *packed, const float *bias, int64_t rows, int64_t words,
              int64_t outputs, int64_t threads) {
    int64_t passes = (rows + ROWS - 1) / ROWS, pace = passes ? (4 * PANEL + passes - 1) / passes : 0;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < outputs; column += PANEL)
        for (int64_t pass = 0; pass < passes; pass++) {
            int64_t row = rows * pass / passes;
            const word *panel = packed + column * words;
            const char *ahead = (const char *)(panel + PANEL * words) + pass * words * pace;
#define TILE(n) \
    case n: \
        if (n <= ROWS) tile(n, out + row * outputs + column, x + row * words, panel, bias + column, words, outputs, ahead, pace); \
        break;
            switch (rows * (pass + 1) / passes - row) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
        }
}
#endif
