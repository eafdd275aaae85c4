/* A matrix product, to which a LoRA's own can be added before the result is rounded.
 *
 * Depths are counted in words. A word is one float32, or two bfloat16 numbers that follow each other in the sum. */

#include "tiles.h"

#ifdef MULTIPLIES
#define PER_WORD (HALF ? 2 : 1)
#define COLUMNS (LANES == 16 ? 128 : 96) /* of the block of weights that a thread packs, which stays in its L2 cache */
#define DEPTH (LANES == 16 ? 768 : 576)
#define MOST_RANK 128
const int64_t most_rank = MOST_RANK, inputs_in_registers = DEPTH * PER_WORD; /* for products.py */

/* x · weight. x is [rows, inputs], with each row filled up to whole words. One of the weight's two strides is 1. */
typedef struct { const number *x, *weight; int64_t down, across, inputs; } term;

INLINE int64_t words_of(term t) { return (t.inputs + PER_WORD - 1) / PER_WORD; }

/* Copy 8 × 8 words that lie by columns into a panel. */
INLINE void transpose(float *to, const float *at, int64_t stride) {
    EACH(half, 2) {
        __m256 pairs[4], mixed[4];
        EACH(i, 4) {
            __m128 upper = _mm_loadu_ps(at + i * stride + 4 * half), lower = _mm_loadu_ps(at + (i + 4) * stride + 4 * half);
            pairs[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(upper), lower, 1);
        }
        EACH(i, 2) {
            mixed[i] = _mm256_unpacklo_ps(pairs[2 * i], pairs[2 * i + 1]);
            mixed[i + 2] = _mm256_unpackhi_ps(pairs[2 * i], pairs[2 * i + 1]);
        }
        EACH(i, 2) {
            _mm256_storeu_ps(to + (4 * half + 2 * i) * PANEL, _mm256_shuffle_ps(mixed[2 * i], mixed[2 * i + 1], 0x44));
            _mm256_storeu_ps(to + (4 * half + 2 * i + 1) * PANEL, _mm256_shuffle_ps(mixed[2 * i], mixed[2 * i + 1], 0xee));
        }
    }
}

/* Copy `depth` words of some columns of a weight, from word `first` on, into panels that begin `gap` words apart. */
static void pack_block(float *packed, int64_t gap, term t, int64_t first, int64_t depth, int64_t column, int64_t columns) {
    const number *corner = t.weight + first * PER_WORD * t.down + column * t.across;
    if (t.across == 1)
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < columns; j += LANES) {
                const number *at = corner + k * PER_WORD * t.down + j;
                EACH(row, PER_WORD) __builtin_prefetch(at + (24 + row) * t.down, 0, 2);
                reals words = load(at);
#if HALF
                reals second = (first + k) * 2 + 1 < t.inputs ? load(at + t.down) : (reals){0};
                words = (reals)_mm512_or_si512(_mm512_srli_epi32((__m512i)words, 16), (__m512i)second);
#endif
                store_floats(packed + j / PANEL * gap + k * PANEL + j % PANEL, words);
            }
    else
        for (int64_t j = 0; j < columns; j += 8) {
            matrix words = by_columns(corner + j * t.across, t.across / PER_WORD);
            float *to = packed + j / PANEL * gap + j % PANEL;
            int64_t k = 0;
            for (; k + 8 <= depth; k += 8) {
                EACH(i, 4) __builtin_prefetch(from(words, k, 8 + k / 2 % 8 + i).at);
                transpose(to + k * PANEL, from(words, k, 0).at, words.across);
            }
            for (; k < depth; k++) EACH(i, 8) memcpy(to + k * PANEL + i, from(words, k, i).at, sizeof(float));
        }
}

/* One block of the sum, for some rows and columns. Sums wait in `partial` until the last block, which adds the LoRA. */
typedef struct {
    number *out;
    float *partial;
    matrix x, low_rank;
    panels weights; /* the LoRA's follow the others */
    int64_t stride, depth, rank;
    int is_first, is_last;
} block;

INLINE void block_tile(const block *b, int64_t i, int64_t j, int64_t rows, int columns) {
    tile sums;
    EACH(r, ROWS) EACH(v, columns / LANES) {
        int64_t at = (i + MIN(r, rows - 1)) * b->stride + j + v * LANES;
        __builtin_prefetch(b->out + at, 1);
        sums[r][v] = b->is_first ? (reals){0} : load_floats(b->partial + at);
    }
    panels weights = from_panel((panels){b->weights.at, PANEL, b->weights.gap}, 0, j);
    accumulate(sums, HALF, by_rows(from(b->x, i, 0).at, b->x.down), weights, rows, b->depth, columns);
    accumulate(sums, HALF, by_rows(from(b->low_rank, i, 0).at, b->rank), from_panel(weights, b->depth, 0), rows, b->rank, columns);
    EACH(r, ROWS) EACH(v, columns / LANES) {
        int64_t at = (i + MIN(r, rows - 1)) * b->stride + j + v * LANES;
        if (b->is_last) store(b->out + at, sums[r][v]);
        else store_floats(b->partial + at, sums[r][v]);
    }
}

static __attribute__((noinline)) void compute_block(const block *b, int64_t rows, int64_t columns) {
#define TILE(i, j, width) block_tile(b, i, j, rows - i, width)
    EACH_TILE(rows, columns, TILE)
#undef TILE
}

/* out = the sum of two terms, [rows, outputs]. The second has up to MOST_RANK inputs.
 * `partial` has that shape too, and is used only past DEPTH words. In float32 it may be `out`. */
void multiply(number *out, float *partial, const term *terms, int64_t rows, int64_t outputs, int64_t threads) {
    term main = terms[0], lora = terms[1];
    int64_t words = words_of(main), blocks = (outputs + COLUMNS - 1) / COLUMNS;
    int64_t whole = blocks - blocks % threads; /* each of the other blocks is split by rows, so that the threads end together */
    if (outputs % COLUMNS && whole == blocks) whole -= threads;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t job = 0; job < whole + (blocks - whole) * threads; job++) {
        float packed[COLUMNS * (DEPTH + MOST_RANK)] __attribute__((aligned(64)));
        int64_t parts = job < whole ? 1 : threads, part = job < whole ? 0 : (job - whole) % threads;
        int64_t j = (job < whole ? job : whole + (job - whole) / threads) * COLUMNS, columns = MIN(COLUMNS, outputs - j);
        int64_t i = rows * part / parts, count = rows * (part + 1) / parts - i;
        for (int64_t k = 0; k < words && count; k += DEPTH) {
            block b = {.out = out + i * outputs + j, .partial = partial + i * outputs + j, .stride = outputs};
            b.is_first = k == 0;
            b.is_last = k + DEPTH >= words;
            b.depth = MIN(DEPTH, words - k);
            b.rank = b.is_last ? words_of(lora) : 0;
            b.x = from(by_rows(main.x, words), i, k);
            b.low_rank = from(by_rows(lora.x, b.rank), i, 0);
            b.weights = (panels){packed, PANEL, (b.depth + b.rank) * PANEL};
            pack_block(packed, b.weights.gap, main, k, b.depth, j, columns);
            pack_block(packed + b.depth * PANEL, b.weights.gap, lora, 0, b.rank, j, columns);
            compute_block(&b, count, columns);
        }
    }
}
#endif
