/* The operand types of a matmul. Operands are read in words of 32 bits. A word is one float32 or, where the CPU has a
   bfloat16 dot product, two bfloat16 values that are neighbours in the sum. Both kinds accumulate in float32. */
#pragma once
#include "common.h"

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#define PANEL (2 * LANES)

typedef float word __attribute__((aligned(2), may_alias));
typedef float vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#include <immintrin.h>
#define PER_WORD 2
typedef stored operand;
typedef int32_t places __attribute__((vector_size(64)));

INLINE operand as_operand(stored value) { return value; }
INLINE word word_of(operand first, operand second) { return from_bits(first | (uint32_t)second << 16); }
INLINE vector plus_products(vector sums, word factor, vector others) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(factor), (__m512bh)others);
}
INLINE vector narrow_both(vector first, vector second) { return (vector)_mm512_cvtne2ps_pbh(second, first); }
INLINE vector widen_vector(const stored *values) {
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)values)), 16);
}

/* Transposes 16 x 16 words, in four rounds of interleaving the first half with the second. */
INLINE void transpose(const stored *from, count step, word *to, count to_step) {
    const places low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    vector rows[5][LANES];
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) rows[0][i] = *(const vector *)(from + i * step);
    _Pragma("GCC unroll 4") for (int round = 0; round < 4; round++) _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++)
        rows[round + 1][i] = __builtin_shuffle(rows[round][i / 2], rows[round][8 + i / 2], low + i % 2 * 8);
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) *(vector *)(to + i * to_step) = rows[4][i];
}

/* These convert a float32 matrix to a matmul's left operand, for a sum along its rows or down its columns. */
static inline const word *words_along(const float *values, count rows, count columns, word *room) {
    for (count i = 0; i < rows * columns; i += PANEL)
        *(vector *)(room + i / 2) = narrow_both(*(const vector *)(values + i), *(const vector *)(values + i + LANES));
    return room;
}
static inline const word *words_down(const float *values, count rows, count columns, word *room) {
    const places zip = (places){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
    for (count row = 0; row < rows; row += 2)
        for (count j = 0; j < columns; j += LANES) {
            const float *own = values + row * columns + j;
            const vector both = narrow_both(*(const vector *)own, row + 1 < rows ? *(const vector *)(own + columns) : (vector){0});
            *(vector *)(room + row / 2 * columns + j) = (vector)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)both);
        }
    return room;
}
#else
#define PER_WORD 1
typedef float operand;

INLINE operand as_operand(stored value) { return widen(value); }
INLINE word word_of(operand first, operand second) { return first; }
INLINE vector plus_products(vector sums, word factor, vector others) { return sums + factor * others; }
INLINE const word *words_along(const float *values, count rows, count columns, word *room) { return values; }
INLINE const word *words_down(const float *values, count rows, count columns, word *room) { return values; }
#endif

INLINE count words_in(count depth) { return (depth + PER_WORD - 1) / PER_WORD; }
