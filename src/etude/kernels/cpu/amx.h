/* The inner kernel of C = A B on Intel's AMX. Four of its tile registers hold a square of C, SIDE rows by one panel.
   The sum advances in steps of LANES words, so both operands are padded with zeros to a whole number of steps. */
#pragma once
#include "tile.h"

#if PER_WORD == 2 && defined(__AMX_BF16__) && !defined(WITHOUT_AMX)
#define AMX
#define SIDE PANEL
#define STEP (SIDE * LANES) /* the words that one step reads of either operand */

INLINE count steps_in(count words) { return (words + LANES - 1) / LANES; }

/* Makes all eight registers 16 rows of 64 bytes. Each thread must call this first, and `release_tiles` last. */
INLINE void configure_tiles(void) {
    static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}
INLINE void release_tiles(void) { _tile_release(); }

/* Says where SIDE rows of A lie: how many words there are from one row to the next, and from one step to the next. */
struct rows { const word *first; count row_step, advance; };

INLINE struct rows packed_rows(const word *room) { return (struct rows){room, LANES, STEP}; }

/* Returns up to SIDE rows of A, each of `depth` values, where they lie if they fill whole steps, and else packed into `room`.
   Rows that are a multiple of 2 kB apart are packed too, since they would evict one another from the cache.
   `is_packed` says that `room` still holds them from an earlier call. */
static inline struct rows take_rows(const stored *a, count a_step, count rows, count depth, word *restrict room, count is_packed) {
    if (rows == SIDE && depth % (2 * LANES) == 0 && a_step % (2 * LANES) == 0 && a_step % 1024) return (struct rows){(const word *)a, a_step / 2, LANES};
    vector *to = (vector *)room;
    for (count k = 0; k < depth && !is_packed; k += 2 * LANES) {
        const __mmask32 inside = depth - k < 2 * LANES ? (1u << (depth - k)) - 1 : -1;
        for (count i = 0; i < SIDE; i++) *to++ = i < rows ? (vector)_mm512_maskz_loadu_epi16(inside, a + i * a_step + k) : (vector){0};
    }
    return packed_rows(room);
}

/* Packs up to SIDE rows of a transposed A, in which a row's `depth` words are `step` words apart. */
static inline struct rows take_columns(const word *a, count step, count rows, count depth, word *restrict room) {
    for (count k = 0; k < depth; k += LANES, a += LANES * step) {
        word filled[STEP];
        const count ragged = rows < SIDE || depth - k < LANES;
        if (ragged) memset(filled, 0, sizeof filled);
        for (count i = 0; ragged && i < MIN(LANES, depth - k); i++) memcpy(filled + i * SIDE, a + i * step, rows * sizeof(word));
        for (int half = 0; half < SIDE; half += LANES)
            transpose((const stored *)((ragged ? filled : a) + half), 2 * (ragged ? SIDE : step), room + k * SIDE + half * LANES, LANES);
    }
    return packed_rows(room);
}

INLINE void clear_square(void) { _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3); }

/* Describes memory to prefetch: at each step `lines` cache lines that are `apart` bytes apart, and `advance` bytes on at the next. */
struct fetch { const char *next; count lines, apart, advance; };

/* Adds the product of the rows and a panel to the square, over `steps` steps. */
INLINE void add_to_square(struct rows a, const word *panel, count steps, struct fetch f) {
    __asm__ volatile("" : : : "memory"); /* gcc does not know that loading a tile reads memory */
    for (count step = 0; step < steps; step++, a.first += a.advance, panel += STEP, f.next += f.advance) {
        for (count line = 0; line < f.lines; line++) __builtin_prefetch(f.next + line * f.apart, 0, 2);
        _tile_loadd(4, a.first, a.row_step * sizeof(word));
        _tile_stream_loadd(6, panel, PANEL * sizeof(word));
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, panel + LANES, PANEL * sizeof(word));
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a.first + LANES * a.row_step, a.row_step * sizeof(word));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    __asm__ volatile("" : : : "memory");
}

/* Writes the square's first `rows` rows to the part of C that `t` describes. */
INLINE void store_square(count rows, const struct tile *t) {
    float sums[SIDE * PANEL] __attribute__((aligned(64)));
    const count direct = rows == SIDE && t->columns == PANEL && !t->add && !t->rounded, step = direct ? t->c_step : PANEL;
    float *to = direct ? t->c : sums;
    _tile_stored(0, to, step * sizeof(float));
    _tile_stored(1, to + LANES, step * sizeof(float));
    _tile_stored(2, to + LANES * step, step * sizeof(float));
    _tile_stored(3, to + LANES * step + LANES, step * sizeof(float));
    for (count i = 0; i < rows && !direct; i++) {
        const vector *row = (const vector *)(sums + i * PANEL);
        if (t->columns == PANEL) finish_row(*t, i, row[0], row[1]);
        else if (t->rounded && !t->add) _mm512_mask_storeu_epi16((stored *)t->c + i * t->c_step, (1u << t->columns) - 1, (__m512i)narrow_both(row[0], row[1]));
        else finish_ragged(t, i, row[0], row[1]);
    }
}
#else
INLINE void configure_tiles(void) {}
INLINE void release_tiles(void) {}
#endif
