/* The inner kernel of C = A B. B is read in panels: strips two vectors wide, each stored one row of words after another.
   A tile of C, which is a few rows by one panel, stays in the registers. */
#pragma once
#include "words.h"

#define TILE (3 * LANES / 4)

INLINE word word_at(const stored *b, count row_step) { return word_of(as_operand(b[0]), PER_WORD == 2 ? as_operand(b[row_step]) : 0); }

static void pack_panel(const stored *b, count row_step, count column_step, count depth, count columns, word *restrict panel) {
    const count whole = depth / PER_WORD, down = PER_WORD * row_step;
    count done = 0;
    if (columns < PANEL) memset(panel, 0, words_in(depth) * PANEL * sizeof(word));
    if (column_step == 1 && columns % LANES == 0)
        for (; done < whole; done++)
            for (int half = 0; half < columns; half += LANES)
                _Pragma("omp simd") for (int j = half; j < half + LANES; j++) panel[done * PANEL + j] = word_at(b + done * down + j, row_step);
#if PER_WORD == 2
    if (row_step == 1 && columns % LANES == 0)
        for (; done + LANES <= whole; done += LANES)
            for (int j = 0; j < columns; j += LANES) transpose(b + done * down + j * column_step, column_step, panel + done * PANEL + j, PANEL);
#endif
    for (; done < whole; done += 64)
        for (count j = 0; j < columns; j++)
            for (count k = done; k < MIN(done + 64, whole); k++) panel[k * PANEL + j] = word_at(b + k * down + j * column_step, row_step);
    for (count j = 0; j < columns && depth % PER_WORD; j++) panel[whole * PANEL + j] = word_of(as_operand(b[whole * down + j * column_step]), 0);
}

/* A's strides and the depth are counted in words. C is float32, or of type `operand` if `rounded` is set. */
struct tile { const word *a, *panel; void *c; count a_step, a_depth_step, c_step, depth, columns, add, rounded; const char *next; count next_step; };

static __attribute__((noinline)) void finish_ragged(const struct tile *t, count i, vector first, vector second) {
    const vector both[2] = {first, second};
    for (count j = 0, at = i * t->c_step; j < t->columns; j++, at++) {
        const float sum = both[j / LANES][j % LANES];
        if (PER_WORD == 2 && t->rounded) ((stored *)t->c)[at] = narrow((t->add ? widen(((stored *)t->c)[at]) : 0) + sum);
        else ((float *)t->c)[at] = (t->add ? ((float *)t->c)[at] : 0) + sum;
    }
}

INLINE void finish_row(const struct tile t, count i, vector first, vector second) {
#if PER_WORD == 2
    if (t.rounded) {
        stored *c = (stored *)t.c + i * t.c_step;
        if (t.add) first += widen_vector(c), second += widen_vector(c + LANES);
        *(vector *)c = narrow_both(first, second);
        return;
    }
#endif
    vector *c = (vector *)((float *)t.c + i * t.c_step);
    if (t.add) first += c[0], second += c[1];
    c[0] = first, c[1] = second;
}

INLINE void multiply_rows(const int rows, const struct tile *given, const int fetching, const count a_depth_step) {
    const struct tile t = *given;
    vector sums[TILE][2] = {0};
    const word *panel = t.panel;
    const char *next = t.next;
#if LANES == 8
#pragma GCC unroll 4
#endif
    for (count k = 0; k < t.depth; k++, panel += PANEL) {
        vector left = *(const vector *)panel, right = *(const vector *)(panel + LANES);
        if (fetching) __builtin_prefetch(next += t.next_step, 0, 2);
#pragma GCC unroll 12
        for (int i = 0; i < rows; i++) {
            word factor = t.a[i * t.a_step + k * a_depth_step];
            sums[i][0] = plus_products(sums[i][0], factor, left);
            sums[i][1] = plus_products(sums[i][1], factor, right);
#ifdef __AVX2__ /* without this barrier the compiler loads every factor first, and runs out of registers */
            __asm__ volatile("" : "+v"(sums[i][0]), "+v"(sums[i][1]));
#endif
        }
    }
    if (t.columns == PANEL) {
        _Pragma("GCC unroll 12") for (int i = 0; i < rows; i++) finish_row(t, i, sums[i][0], sums[i][1]);
    } else {
        vector spilled[TILE][2];
        _Pragma("GCC unroll 12") for (int i = 0; i < rows; i++) spilled[i][0] = sums[i][0], spilled[i][1] = sums[i][1];
        for (int i = 0; i < rows; i++) finish_ragged(given, i, spilled[i][0], spilled[i][1]);
    }
}

#define OF(rows) case rows: return multiply_rows(rows, t, 1, t->a_depth_step);
static __attribute__((noinline)) void multiply_tile(count rows, const struct tile *t) {
    if (rows == TILE && t->a_depth_step == 1) return t->next ? multiply_rows(TILE, t, 1, 1) : multiply_rows(TILE, t, 0, 1);
    switch (rows) {
        case TILE: return multiply_rows(TILE, t, 0, t->a_depth_step);
        OF(1) OF(2) OF(3) OF(4) OF(5)
#if TILE == 12
        OF(6) OF(7) OF(8) OF(9) OF(10) OF(11)
#endif
    }
}
