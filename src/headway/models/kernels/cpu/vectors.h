/* Vectors as wide as this CPU has them, for all the kernels. HALF is 1 if the model computes in bfloat16, and 0 for float32. */

#pragma once
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif

/* Whether our matrix products are faster than torch's. With AMX, oneDNN's are. */
#if HALF ? defined(__AVX512BF16__) && !defined(__AMX_BF16__) : defined(__AVX2__) && defined(__FMA__)
#define MULTIPLIES
#endif

typedef float reals __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
#if HALF
typedef uint16_t number;
#else
typedef float number;
#endif

INLINE reals load_floats(const float *from) {
    reals x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_floats(float *to, reals x) { memcpy(to, &x, sizeof x); }

INLINE reals load(const number *from) {
#if !HALF
    return load_floats(from);
#elif LANES == 16
    return (reals)((ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#else
    ints bits;
    EACH(lane, LANES) bits[lane] = (uint32_t)from[lane] << 16;
    return (reals)bits;
#endif
}

/* Ties round to even, and NaN stays NaN. */
INLINE void store(number *to, reals x) {
#if !HALF
    reals rounded = x;
#elif defined(__AVX512BF16__)
    __m256bh rounded = _mm512_cvtneps_pbh(x);
#else
    ints bits = (ints)x;
    halves rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16 | (x != x), halves);
#endif
    memcpy(to, &rounded, sizeof rounded);
}

/* Return sum + x * y. With `pairs`, each of their 32-bit words holds two bfloat16 numbers, and both products are added. */
INLINE reals add_product(int pairs, reals sum, float x, reals y) {
#ifdef __AVX512BF16__
    if (pairs) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(x), (__m512bh)y);
#endif
    return sum + x * y;
}

INLINE ints lane_numbers(void) {
    ints lanes;
    EACH(lane, LANES) lanes[lane] = lane;
    return lanes;
}

INLINE reals pick(ints when, reals yes, reals no) { return (reals)((when & (ints)yes) | (~when & (ints)no)); }
INLINE reals larger(reals x, reals y) { return pick(y > x, y, x); }

INLINE float largest(reals x) {
    EACH(round, __builtin_ctz(LANES)) x = larger(x, __builtin_shuffle(x, lane_numbers() ^ 1 << round));
    return x[0];
}

INLINE float total(reals x) {
    EACH(round, __builtin_ctz(LANES)) x += __builtin_shuffle(x, lane_numbers() ^ 1 << round);
    return x[0];
}

/* exp(x) for x <= 0. */
INLINE reals decay(reals x) {
    const float factorials[] = {720, 120, 24, 6, 2, 1, 1};
    ints gone = x < -87, n = __builtin_convertvector(pick(gone, (reals){0}, x) * 1.44269504f - 0.5f, ints);
    reals rest = x - __builtin_convertvector(n, reals) * 0.693147181f, series = (reals){0} + 1.0f / 5040;
    EACH(term, 7) series = series * rest + 1 / factorials[term];
    return pick(gone, (reals){0}, series * (reals)((n + 127) << 23));
}
