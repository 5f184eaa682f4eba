/* Grouped matrix multiplication: each expert's rows of a float32 A, times that expert's own matrix. */
#include "words.h"

#if PER_WORD == 1
#define FEW_ROWS 128
#define CACHED_ROWS 32
#define TALL 4
#define WIDE 3

void multiply(const word *a, count a_step, const void *b, count row_step, count column_step, char *c, count c_step,
              count rows, count values, count columns, count add, count rounded);

INLINE void dot_tile(const int tall, const float *a, const stored *b, count column_step, float *c, count c_step,
                     count depth, count wide, count add) {
    eight sums[TALL][WIDE] = {0};
    const stored *column[WIDE];
    for (int j = 0; j < WIDE; j++) column[j] = b + MIN(j, wide - 1) * column_step;
    for (count k = 0; k < depth; k += 8) {
        eight weights[WIDE];
        __builtin_prefetch(b + WIDE * (column_step + k), 0, 2);
        _Pragma("GCC unroll 3") for (int j = 0; j < WIDE; j++) weights[j] = widen_eight(column[j] + k);
        _Pragma("GCC unroll 4") for (int i = 0; i < tall; i++) {
            eight inputs = *(const eight *)(a + i * depth + k);
#ifdef __AVX2__ /* without this barrier the compiler loads the inputs again for each column */
            __asm__("" : "+x"(inputs));
#endif
            _Pragma("GCC unroll 3") for (int j = 0; j < WIDE; j++) sums[i][j] += inputs * weights[j];
        }
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < tall; i++) {
        const eight halves = paired(paired(sums[i][0], sums[i][1]), paired(sums[i][2], sums[i][2]));
        const eight totals = halves + __builtin_shuffle(halves, (lanes){4, 5, 6, 7, 0, 1, 2, 3});
        _Pragma("GCC unroll 3") for (int j = 0; j < WIDE; j++)
            if (j < wide) c[i * c_step + j] = add ? c[i * c_step + j] + totals[j] : totals[j];
    }
}

/* Multiplies by dot products, which read B where it lies. With few rows, packing it would cost more than the sums. */
static void multiply_by_dots(const float *a, const stored *b, count column_step, float *c, count c_step, count rows,
                             count depth, count columns, count add) {
#define TILE_OF(tall) dot_tile(tall, a + i * depth, b + j * column_step, column_step, c + i * c_step + j, c_step, depth, MIN(WIDE, columns - j), add)
    for (count top = 0; top < rows; top += CACHED_ROWS)
        for (count j = 0; j < columns; j += WIDE)
            for (count i = top; i < MIN(rows, top + CACHED_ROWS); i += TALL)
                switch (rows - i) {
                    case 1: TILE_OF(1); break;
                    case 2: TILE_OF(2); break;
                    case 3: TILE_OF(3); break;
                    default: TILE_OF(TALL);
                }
}

/* A is [rows, depth] and C is [rows, columns]. Expert e has the rows before `ends[e]` that no earlier one has.
   Each thread takes a slice of one expert's columns at a time, so no sum is split. */
void multiply_groups(const float *a, const stored *b, count expert_step, count row_step, count column_step, float *c,
                     const int32_t *ends, count experts, count depth, count columns, count add) {
    const count slices = (8 * omp_get_max_threads() + experts - 1) / experts, unit = WIDE * PANEL;
    const count width = ((columns + slices - 1) / slices + unit - 1) / unit * unit;
#pragma omp parallel for collapse(2) schedule(dynamic) if (ends[experts - 1] * depth * columns > 16 * WORTH_THREADS)
    for (count expert = 0; expert < experts; expert++)
        for (count first = 0; first < columns; first += width) {
            const count top = expert ? ends[expert - 1] : 0, rows = ends[expert] - top, wide = MIN(width, columns - first);
            const stored *own = b + expert * expert_step + first * column_step;
            float *corner = c + top * columns + first;
            if (row_step == 1 && depth % 8 == 0 && depth >= 32 && (rows <= FEW_ROWS || columns < PANEL))
                multiply_by_dots(a + top * depth, own, column_step, corner, columns, rows, depth, wide, add);
            else if (rows)
                multiply(a + top * depth, depth, own, row_step, column_step, (char *)corner, columns, rows, depth, wide, add, 0);
        }
}
#endif
