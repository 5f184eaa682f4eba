/* The heart of a product C = A B. B is read in panels of 16 columns, each stored row after row.
   A tile of 6 rows by one panel stays in AVX2's registers. */
#pragma once
#include "common.h"

#define PANEL 16
#define TILE 6

static void pack_panel(const stored *b, count row_step, count column_step, count depth, count columns, float *panel) {
    if (columns < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
    if (column_step == 1 && columns == PANEL)
        for (count k = 0; k < depth; k++)
            for (int j = 0; j < PANEL; j++) panel[k * PANEL + j] = widen(b[k * row_step + j]);
    else
        for (count start = 0; start < depth; start += 64)
            for (count j = 0; j < columns; j++)
                for (count k = start; k < MIN(start + 64, depth); k++)
                    panel[k * PANEL + j] = widen(b[k * row_step + j * column_step]);
}

struct tile { const float *a, *panel; float *c; count a_step, a_depth_step, c_step, depth, columns, add; const char *next; count next_step; };

INLINE void multiply_rows(const int rows, const struct tile *t, const int fetching, const count a_depth_step) {
    eight sums[TILE][2] = {0};
    const float *a = t->a, *panel = t->panel;
    const char *next = t->next;
    const count a_step = t->a_step, next_step = t->next_step, depth = t->depth;
#pragma GCC unroll 4
    for (count k = 0; k < depth; k++, panel += PANEL) {
        eight left = *(const eight *)panel, right = *(const eight *)(panel + 8);
        if (fetching) __builtin_prefetch(next += next_step, 0, 2);
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            float factor = a[i * a_step + k * a_depth_step];
            sums[i][0] += factor * left;
            sums[i][1] += factor * right;
#ifdef __AVX2__ /* or the compiler loads every factor first, and runs out of registers */
            __asm__ volatile("" : "+x"(sums[i][0]), "+x"(sums[i][1]));
#endif
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        float *c = t->c + i * t->c_step;
        if (t->columns == PANEL) {
            if (t->add) sums[i][0] += *(eight *)c, sums[i][1] += *(eight *)(c + 8);
            *(eight *)c = sums[i][0], *(eight *)(c + 8) = sums[i][1];
        } else {
            float row[PANEL];
            *(eight *)row = sums[i][0], *(eight *)(row + 8) = sums[i][1];
            for (count j = 0; j < t->columns; j++) c[j] = (t->add ? c[j] : 0) + row[j];
        }
    }
}

static __attribute__((noinline)) void multiply_tile(count rows, const struct tile *t) {
    if (rows == TILE && t->a_depth_step == 1) return t->next ? multiply_rows(TILE, t, 1, 1) : multiply_rows(TILE, t, 0, 1);
    switch (rows) {
        case 6: return multiply_rows(6, t, 0, t->a_depth_step);
        case 5: return multiply_rows(5, t, 1, t->a_depth_step);
        case 4: return multiply_rows(4, t, 1, t->a_depth_step);
        case 3: return multiply_rows(3, t, 1, t->a_depth_step);
        case 2: return multiply_rows(2, t, 1, t->a_depth_step);
        default: return multiply_rows(1, t, 1, t->a_depth_step);
    }
}
