/* Matrix multiplication: C = A B, or C += A B. A holds values of type `operand`, in whole words (see words.h). */
#include "codes.h"

#define DEEPEST (LANES == 8 ? 768 : 2048) /* the most words of depth at a time, so that a tile's rows of A stay cached */
#define CACHED (64 * 1024)                /* how many words of B are kept in the L2 cache */
#define FEW_ROWS 96

const count panel_width = PANEL, per_word = PER_WORD, deepest = DEEPEST;

/* Each panel has room for `room` values of depth. */
void pack(const stored *b, count row_step, count column_step, count depth, count columns, word *panels, count room) {
#pragma omp parallel for
    for (count j = 0; j < columns; j += PANEL)
        pack_panel(b + j * column_step, row_step, column_step, depth, MIN(PANEL, columns - j), panels + j * words_in(room));
}

void dequantize(const uint8_t *data, const float *scales, const float *table, count bits, count block, stored *to, count length) {
    const struct codes q = {data, scales, table, bits, block};
#pragma omp parallel for if (length > 4 * WORTH_THREADS)
    for (count first = 0; first < length; first += WORTH_THREADS)
        decode(q, first, first / block, MIN(WORTH_THREADS, length - first), to + first);
}

/* With a `row_step` of 0, `b` holds what `pack` wrote. Otherwise panels are packed as they are needed, from `b` or `q`.
   At a depth past DEEPEST, C holds partial sums, so it should be float32 and not `rounded`. */
static void multiply_any(const word *a, count a_step, const void *b, const struct codes *q, count row_step, count column_step,
                         char *c, count c_step, count rows, count values, count columns, count add, count rounded) {
    const count depth = words_in(values), c_size = rounded ? sizeof(operand) : sizeof(float);
    const count panels = (columns + PANEL - 1) / PANEL, packed = row_step == 0, slabs = (depth + DEEPEST - 1) / DEEPEST;
    /* With few rows, reading B is the main cost, so take one whole panel at a time and prefetch the next. */
    const count streaming = packed && rows <= FEW_ROWS;
    const count slab = streaming ? depth : (depth + slabs - 1) / slabs, together = streaming ? 1 : CACHED / PANEL / slab;
#pragma omp parallel if (rows * values * columns > 16 * WORTH_THREADS)
    {
        word own[CACHED] __attribute__((aligned(64)));
        count across = omp_get_num_threads();
        while (across > 1 && (omp_get_num_threads() % across || panels < (streaming ? 1 : 4) * across)) across--;
        const count down = omp_get_num_threads() / across, x = omp_get_thread_num() % across, y = omp_get_thread_num() / across;
        const count top = rows * y / down, height = rows * (y + 1) / down - top, tiles = (height + TILE - 1) / TILE;
        const count end = panels * (x + 1) / across;
        for (count first = panels * x / across; first < end; first += together)
            for (count k = 0; k < depth; k += slab) {
                const count last = MIN(first + together, end), thick = MIN(slab, depth - k);
                for (count p = first; p < last && !packed; p++) {
                    const count corner = k * PER_WORD * row_step + p * PANEL * column_step;
                    const count deep = MIN(thick * PER_WORD, values - k * PER_WORD), wide = MIN(PANEL, columns - p * PANEL);
                    if (q) pack_codes(*q, corner, row_step, column_step, deep, wide, own + (p - first) * PANEL * thick);
                    else pack_panel((const stored *)b + corner, row_step, column_step, deep, wide, own + (p - first) * PANEL * thick);
                }
                for (count index = 0, row = top; index < tiles; index++) {
                    const count tall = streaming ? top + height * (index + 1) / tiles - row : MIN(TILE, top + height - row);
                    for (count p = first; p < last; p++) {
                        const word *panel = packed ? (const word *)b + (p * depth + k) * PANEL : own + (p - first) * PANEL * thick;
                        const count bytes = PANEL * sizeof(word), share = (bytes + tiles - 1) / tiles;
                        const char *next = streaming ? (const char *)(panel + depth * PANEL) + index * depth * bytes / tiles : NULL;
                        char *corner = c + (row * c_step + p * PANEL) * c_size;
                        struct tile t = {a + row * a_step + k, panel, corner, a_step, 1, c_step, thick,
                                         MIN(PANEL, columns - p * PANEL), add || k, rounded, next, streaming ? share : 0};
                        for (count i = 0; i < tall; i++) __builtin_prefetch(corner + (i * c_step + PANEL) * c_size, 1);
                        multiply_tile(tall, &t);
                    }
                    row += tall;
                }
            }
    }
}

void multiply(const word *a, count a_step, const void *b, count row_step, count column_step, char *c, count c_step,
              count rows, count values, count columns, count add, count rounded) {
    multiply_any(a, a_step, b, NULL, row_step, column_step, c, c_step, rows, values, columns, add, rounded);
}

void multiply_codes(const word *a, count a_step, const uint8_t *data, const float *scales, const float *table, count bits, count block,
                    count row_step, count column_step, char *c, count c_step, count rows, count values, count columns, count add, count rounded) {
    const struct codes q = {data, scales, table, bits, block};
    multiply_any(a, a_step, NULL, &q, row_step, column_step, c, c_step, rows, values, columns, add, rounded);
}
