/* The inner loop of a matrix product: a tile of sums that stays in registers. */

#pragma once
#include "vectors.h"

#define ROWS 6                         /* of a tile */
#define PANEL 16                       /* columns of the right-hand matrix that lie side by side */
#define WIDEST (LANES == 16 ? 64 : 16) /* the most columns of a tile */

typedef reals tile[ROWS][WIDEST / LANES];

/* A matrix of 32-bit words: element (i, j) is at[i * down + j * across]. */
typedef struct { float *at; int64_t down, across; } matrix;

INLINE matrix by_rows(const void *at, int64_t stride) { return (matrix){(float *)at, stride, 1}; }
INLINE matrix by_columns(const void *at, int64_t stride) { return (matrix){(float *)at, 1, stride}; }
INLINE matrix from(matrix m, int64_t i, int64_t j) { return (matrix){m.at + i * m.down + j * m.across, m.down, m.across}; }

/* A matrix cut into panels: element (i, j) is at[i * down + j / PANEL * gap + j % PANEL]. */
typedef struct { const float *at; int64_t down, gap; } panels;

INLINE panels from_panel(panels m, int64_t i, int64_t j) { return (panels){m.at + i * m.down + j / PANEL * m.gap, m.down, m.gap}; }

/* sums += a · b. Where `a` has fewer rows than a tile, its last is repeated. `pairs` and `columns` must be constants. */
INLINE void accumulate(tile sums, int pairs, matrix a, panels b, int64_t rows, int64_t depth, int columns) {
    const float *row[ROWS];
    EACH(r, ROWS) row[r] = from(a, MIN(r, rows - 1), 0).at;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++)
        EACH(r, ROWS) EACH(v, columns / LANES) {
            reals right = load_floats(from_panel(b, k, v * LANES).at + v * LANES % PANEL);
            sums[r][v] = add_product(pairs, sums[r][v], row[r][k * a.across], right);
        }
}

/* Call `compute(i, j, width)`, a macro, for each tile of a matrix whose columns are whole panels. */
#define EACH_TILE(rows, columns, compute) \
    for (int64_t i = 0; i < (rows); i += ROWS) { \
        int64_t j = 0; \
        for (; j + WIDEST <= (columns); j += WIDEST) compute(i, j, WIDEST); \
        for (; WIDEST > PANEL && j + 2 * PANEL <= (columns); j += 2 * PANEL) compute(i, j, MIN(2 * PANEL, WIDEST)); \
        for (; WIDEST > PANEL && j < (columns); j += PANEL) compute(i, j, PANEL); \
    }
