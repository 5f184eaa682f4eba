/* Quantised values, as `Codes` in inputs.py describes them. Value i is table[code i] x scales[i / block]. */
#pragma once
#include "tile.h"

/* With 4 bits, a byte's first code is its upper half. With no table, a code is a signed byte. */
struct codes { const uint8_t *data; const float *scales, *table; count bits, block; };

typedef uint32_t indices __attribute__((vector_size(4 * LANES)));

INLINE void store_vector(vector values, stored *to) {
#if PER_WORD == 2
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
#else
    _Pragma("omp simd") for (int j = 0; j < LANES; j++) to[j] = narrow(values[j]);
#endif
}

/* Returns the table's entries for LANES codes of 4 bits. A shuffle reads only the low bits of each index. */
INLINE vector look_up(const float *table, const uint8_t *data) {
    uint32_t words[2];
    memcpy(words, data, LANES / 2);
#if LANES == 16
    const indices shifts = {4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
    const indices both = (indices)_mm512_mask_set1_epi32(_mm512_set1_epi32(words[0]), 0xff00, words[1]);
    return __builtin_shuffle(*(const vector *)table, both >> shifts);
#else
    const indices shifts = {4, 0, 12, 8, 20, 16, 28, 24};
    return __builtin_shuffle(*(const vector *)table, *(const vector *)(table + LANES), words[0] >> shifts);
#endif
}

INLINE vector look_up_bytes(const float *table, const uint8_t *data) {
    vector values;
    if (table) _Pragma("omp simd") for (int j = 0; j < LANES; j++) values[j] = table[data[j]];
#if LANES == 16
    else values = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)data)));
#else
    else _Pragma("omp simd") for (int j = 0; j < LANES; j++) values[j] = (int8_t)data[j];
#endif
    return values;
}

/* Writes `length` values, from value `first` on. `index` is first / block, which a caller often has without dividing. */
INLINE void decode(const struct codes q, count first, count index, count length, stored *restrict to) {
    for (count at = first; at < first + length; index++) {
        const count end = MIN(first + length, (index + 1) * q.block);
        const float scale = q.scales[index];
#if PER_WORD == 2 /* The table is scaled and rounded once for the block. A byte then becomes two 16-bit indices into it. */
        if (q.bits == 4 && !(at & 1)) {
            const vector scaled = *(const vector *)q.table * scale, table = narrow_both(scaled, scaled);
            for (; at + PANEL <= end; at += PANEL) {
                const indices bytes = (indices)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(q.data + (at >> 1))));
                *(vector *)(to + (at - first)) = (vector)_mm512_permutexvar_epi16((__m512i)(bytes >> 4 | bytes << 16), (__m512i)table);
            }
            if (at == end) continue;
        }
#endif
        if (q.bits == 8)
            for (; at + LANES <= end; at += LANES) store_vector(look_up_bytes(q.table, q.data + at) * scale, to + (at - first));
        else if (!(at & 1))
            for (; at + LANES <= end; at += LANES) store_vector(look_up(q.table, q.data + (at >> 1)) * scale, to + (at - first));
        for (; at < end; at++) {
            const int code = q.bits == 8 ? q.data[at] : (q.data[at >> 1] >> (at & 1 ? 0 : 4)) & 15;
            to[at - first] = narrow((q.table ? q.table[code] : (int8_t)code) * scale);
        }
    }
}

/* Writes `lines` runs of `length` values each, which begin `step` values apart, to rows of `width`. */
INLINE void decode_lines(const struct codes q, count first, count step, count lines, count length, stored *to, count width) {
    const count whole = step / q.block;
    count index = first / q.block;
    for (count line = 0; line < lines; line++, first += step, index += whole) {
        index += first >= (index + 1) * q.block;
        decode(q, first, index, length, to + line * width);
    }
}

#define PIECE 256 /* how many quantised values of a column are decoded at a time */

/* Packs a panel of quantised values, whose corner is value `first`. One of the two steps is 1. */
static inline void pack_codes(const struct codes q, count first, count row_step, count column_step, count depth, count columns, word *panel) {
    stored piece[PIECE * PANEL] __attribute__((aligned(64)));
    for (count k = 0; k < depth; k += PIECE, panel += PIECE / PER_WORD * PANEL) {
        const count thick = MIN(PIECE, depth - k);
        if (row_step == 1) {
            decode_lines(q, first + k, column_step, columns, thick, piece, PIECE);
            pack_panel(piece, 1, PIECE, thick, columns, panel);
        } else {
            decode_lines(q, first + k * row_step, row_step, thick, columns, piece, PANEL);
            pack_panel(piece, PANEL, 1, thick, columns, panel);
        }
    }
}
