/* Sums of matrix products on AMX: C = A1 B1 + A2 B2 + ..., or C += that. The terms are laid end to end along the depth,
   so a low-rank update costs one more step, and not another pass over C. */
#include "amx.h"
#include "codes.h"

#ifdef AMX
#define DEEPEST 128 /* the most steps at a time */
#define CACHED 448  /* how many steps of B's panels are kept in the L2 cache */
#define FEW_ROWS 128

const count amx_deepest = DEEPEST * 2 * LANES;

/* B is the codes `q` if `b` is null. With a `row_step` of 0, `b` holds what `pack` wrote. */
struct term { const stored *a; count a_step, depth; const stored *b; count row_step, column_step; struct codes q; };

/* The part of one term that lies in a slab of the depth: `depth` values from `first` on, which begin at the slab's step `at`. */
struct piece { const struct term *term; count first, depth, at, steps; struct rows rows; };

static count cut_slab(const struct term *terms, count term_count, count start, count stop, struct piece *pieces) {
    count found = 0;
    for (count index = 0, at = 0; index < term_count; at += steps_in(words_in(terms[index++].depth))) {
        const count from = MAX(start, at), first = (from - at) * 2 * LANES, depth = MIN(terms[index].depth, (stop - at) * 2 * LANES) - first;
        if (depth > 0) pieces[found++] = (struct piece){terms + index, first, depth, from - start, steps_in(words_in(depth))};
    }
    return found;
}

/* Packs a piece's `columns` columns from `left` on, as panels that are `steps` steps apart. B is read along its lines in memory. */
static void pack_piece(const struct piece *p, count left, count columns, count steps, word *panels) {
    const struct term *t = p->term;
    const count stride = t->row_step == 1 ? p->depth : t->b ? 8 : 2 * LANES, words = words_in(p->depth);
    for (count k = 0; k < p->depth; k += stride)
        for (count j = 0; j < columns; j += PANEL) {
            const count corner = (p->first + k) * t->row_step + (left + j) * t->column_step, deep = MIN(stride, p->depth - k);
            word *own = panels + (j / PANEL * steps + p->at) * STEP;
            if (t->b) pack_panel(t->b + corner, t->row_step, t->column_step, deep, MIN(PANEL, columns - j), own + k / 2 * PANEL);
            else pack_codes(t->q, corner, t->row_step, t->column_step, deep, MIN(PANEL, columns - j), own + k / 2 * PANEL);
            if (!k) memset(own + words * PANEL, 0, (p->steps * LANES - words) * PANEL * sizeof(word));
        }
}

/* These divide the fetching of a square's rows of A, or of a panel of B, among the `shares` products that come before its use. */
INLINE struct fetch share_of_rows(const struct piece *p, count row, count share, count shares) {
    const count lines = (SIDE + shares - 1) / shares, step = p->term->a_step;
    return (struct fetch){(const char *)(p->term->a + (row + share * lines) * step + p->first), MIN(lines, SIDE - share * lines), step * sizeof(stored), 64};
}
INLINE struct fetch share_of_panel(const word *panel, count steps, count share, count shares) {
    const count lines = (SIDE + shares - 1) / shares;
    return (struct fetch){(const char *)panel + share * steps * lines * 64, lines, 64, lines * 64};
}

/* At a padded depth past `amx_deepest`, C holds partial sums, so it should be float32 and not `rounded`.
   A term whose B is already packed must be the only one. */
void multiply_terms(const struct term *terms, count term_count, char *c, count c_step, count rows, count columns, count add, count rounded) {
    count depth = 0;
    for (count index = 0; index < term_count; index++) depth += steps_in(words_in(terms[index].depth));
    const count c_size = rounded ? sizeof(operand) : sizeof(float), panels = (columns + PANEL - 1) / PANEL;
    const count packed = terms->b && !terms->row_step, few = rows <= FEW_ROWS, squares = (rows + SIDE - 1) / SIDE;
    /* With few rows, reading B is the main cost, so all of A stays in the cache. Otherwise a block of B does, and A passes over it. */
    const count slab = MIN(depth, DEEPEST);
#pragma omp parallel if (squares * SIDE * depth * 2 * LANES * columns > 64 * WORTH_THREADS)
    {
        count across = omp_get_num_threads();
        while (across > 1 && (omp_get_num_threads() % across || panels < (few ? 1 : 4) * across)) across--;
        const count down = omp_get_num_threads() / across, x = omp_get_thread_num() % across, y = omp_get_thread_num() / across;
        const count top = squares * y / down * SIDE, bottom = MIN(rows, squares * (y + 1) / down * SIDE);
        const count begin = panels * x / across, end = panels * (x + 1) / across, blocks = MAX(1, ((end - begin) * slab + CACHED - 1) / CACHED);
        const count together = few && terms->column_step != 1 ? 1 : (end - begin + blocks - 1) / blocks, held = few ? squares : 1;
        word *left = aligned_alloc(64, (held + together) * slab * STEP * sizeof(word)), *right = left + held * slab * STEP;
        struct piece pieces[term_count];
        configure_tiles();
        for (count k = 0; k < depth && top < bottom; k += slab) {
            const count steps = MIN(slab, depth - k), piece_count = cut_slab(terms, term_count, k, k + steps, pieces);
            for (count first = begin; first < end; first += together) {
                const count last = MIN(first + together, end);
                for (const struct piece *p = pieces; p < pieces + piece_count && !packed; p++)
                    pack_piece(p, first * PANEL, MIN(last * PANEL, columns) - first * PANEL, steps, right);
                for (count row = top; row < bottom; row += SIDE) {
                    const count tall = MIN(SIDE, bottom - row);
                    word *own = left + (few ? row / SIDE * steps * STEP : 0);
                    for (struct piece *p = pieces; p < pieces + piece_count; p++)
                        p->rows = take_rows(p->term->a + row * p->term->a_step + p->first, p->term->a_step, tall, p->depth,
                                            own + p->at * STEP, few && first > begin);
                    for (count j = first; j < last; j++) {
                        const word *panel = packed ? (const word *)terms->b + (j * depth + k) * STEP : right + (j - first) * steps * STEP;
                        const struct tile t = {.c = c + (row * c_step + j * PANEL) * c_size, .c_step = c_step,
                                               .columns = MIN(PANEL, columns - j * PANEL), .add = add || k, .rounded = rounded};
                        for (count i = 0; i < tall; i++) __builtin_prefetch((char *)t.c + i * c_step * c_size, 1);
                        clear_square();
                        for (const struct piece *p = pieces; p < pieces + piece_count; p++) {
                            const struct fetch f = !few ? share_of_rows(p, row + SIDE, j - first, last - first)
                                                 : packed ? share_of_panel(panel + depth * STEP, steps, row / SIDE, squares) : (struct fetch){0};
                            add_to_square(p->rows, panel + p->at * STEP, p->steps, f);
                        }
                        store_square(tall, &t);
                    }
                }
            }
        }
        release_tiles();
        free(left);
    }
}
#else
const count amx_deepest = 0;
#endif
