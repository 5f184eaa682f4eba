/* Attention over a pack, forwards and backwards. A run of rows sees its own past, and all of its stem if it has one.
   Queries go in blocks, with the heads that share a key head as more rows. A block's scores are all held at once.

   With P = softmax(scale Q K'):   output = P V      dV = P' grad      dS = P x (grad V' - sum(grad x output))
                                   dQ = scale dS K   dK = scale dS' Q */
#include "tile.h"

#define QUERIES PANEL

struct run { count start, length, stem, padded_start; }; /* `stem` is another run's number, or -1 */
struct block { count run, offset; };
struct pack { const struct run *runs; const struct block *blocks; count block_count, padded, longest, heads, key_heads, width; };
struct part { count first, length, column; }; /* of the padded keys that a block sees, and their place among its scores */

INLINE count padded(count length) { return (length + PANEL - 1) / PANEL * PANEL; }
INLINE count layout_of(const struct pack *p, count key_head) { return key_head * p->padded * padded(p->width) / PER_WORD; }

static void product(const word *a, count a_step, count a_depth_step, count rows, const word *panels, count panel_step,
                    count columns, count depth, float *c, count c_step, count add) {
    for (count j = 0; j < columns; j += PANEL)
        for (count i = 0; i < rows; i += TILE) {
            struct tile t = {a + i * a_step, panels + j / PANEL * panel_step, c + i * c_step + j,
                             a_step, a_depth_step, c_step, words_in(depth), MIN(PANEL, columns - j), add, 0, NULL, 0};
            multiply_tile(MIN(TILE, rows - i), &t);
        }
}

/* For each key head: panels of keys, to score against; or panels of the width, to mix. */
static void lay_out(const struct pack *p, const stored *states, int to_score, word *out) {
    const count width = p->width, step = p->key_heads * width;
#pragma omp for collapse(2)
    for (count head = 0; head < p->key_heads; head++)
        for (count index = 0; index < p->block_count; index++) {
            const struct run *run = p->runs + p->blocks[index].run;
            const count offset = p->blocks[index].offset, keys = MIN(PANEL, run->length - offset), at = run->padded_start + offset;
            const stored *from = states + (run->start + offset) * step + head * width;
            word *own = out + layout_of(p, head);
            if (to_score) pack_panel(from, 1, step, width, keys, own + at * width / PER_WORD);
            for (count d = 0; d < width && !to_score; d += PANEL)
                pack_panel(from + d, step, 1, keys, MIN(PANEL, width - d), own + (d * p->padded + at * PANEL) / PER_WORD);
        }
}

struct view { struct part parts[2]; count first_row, offset, rows, columns, sharers, key_head; };

static struct view view_of(const struct pack *p, count index, count key_head) {
    const struct run *run = p->runs + p->blocks[index].run, *stem = run->stem < 0 ? NULL : p->runs + run->stem;
    const count offset = p->blocks[index].offset, queries = MIN(QUERIES, run->length - offset), sharers = p->heads / p->key_heads;
    const count before = stem ? padded(stem->length) : 0;
    return (struct view){{{stem ? stem->padded_start : 0, stem ? stem->length : 0, 0}, {run->padded_start, offset + queries, before}},
                         run->start + offset, offset, queries * sharers, before + offset + PANEL, sharers, key_head};
}

/* Which of the pack's (row, head) pairs a block's row is. */
INLINE count place(const struct pack *p, const struct view *v, count row) {
    return (v->first_row + row / v->sharers) * p->heads + v->key_head * v->sharers + row % v->sharers;
}

static void take(const struct pack *p, const struct view *v, const stored *from, operand *restrict to) {
    for (count row = 0; row < v->rows; row++)
        for (count d = 0, at = place(p, v, row) * p->width; d < p->width; d++) to[row * p->width + d] = as_operand(from[at + d]);
}

static void score(const struct pack *p, const struct view *v, const operand *rows, const word *keys, float *scores) {
    for (const struct part *part = v->parts; part < v->parts + 2; part++)
        product((const word *)rows, p->width / PER_WORD, 1, v->rows, keys + layout_of(p, v->key_head) + part->first * p->width / PER_WORD,
                PANEL * p->width / PER_WORD, padded(part->length), p->width, scores + part->column, v->columns, 0);
}

static void hide(const struct view *v, count row, float *scores) {
    for (count j = v->parts[0].length; j < v->parts[1].column; j++) scores[j] = -INFINITY;
    for (count j = v->parts[1].column + v->offset + row / v->sharers + 1; j < v->columns; j++) scores[j] = -INFINITY;
}

static void mix(const struct pack *p, const struct view *v, const float *weights, const word *values, word *room, float *out) {
    const word *words = words_along(weights, v->rows, v->columns, room);
    for (const struct part *part = v->parts; part < v->parts + 2; part++)
        product(words + part->column / PER_WORD, v->columns / PER_WORD, 1, v->rows, values + layout_of(p, v->key_head) + part->first * PANEL / PER_WORD,
                p->padded * PANEL / PER_WORD, p->width, part->length, out, p->width, part != v->parts);
}

/* totals[key] += sum over rows of weights[row, key] x rows[row] */
static void spread(const struct pack *p, const struct view *v, const float *weights, const operand *rows, word *room, word *restrict panels, float *totals) {
    const word *words = words_down(weights, v->rows, v->columns, room);
    const count depth = words_in(v->rows), width = p->width;
    for (count d = 0; d < width; d += PANEL)
        for (count row = 0; row < v->rows; row += PER_WORD) {
            const operand *own = rows + row * width + d;
            const count alone = row + 1 == v->rows, columns = MIN(PANEL, width - d);
            for (count j = 0; j < columns; j++) panels[d * depth + row / PER_WORD * PANEL + j] = word_of(own[j], alone ? 0 : own[j + width]);
        }
    for (const struct part *part = v->parts; part < v->parts + 2; part++)
        product(words + part->column, 1, v->columns, part->length, panels, depth * PANEL, p->width, v->rows,
                totals + part->first * p->width, p->width, 1);
}

#define PACK_ARGUMENTS const struct run *runs, const struct block *blocks, count block_count, count padded_rows, \
                       count longest, count heads, count key_heads, count width, float scale, word *laid_out, float *scratch, count threads
#define SET_UP const struct pack pack = {runs, blocks, block_count, padded_rows, longest, heads, key_heads, width}, *p = &pack; \
               const count layout = layout_of(p, key_heads), most = QUERIES * heads / key_heads, wide = padded(width)

/* `laid_out` has room for two layouts, and `scratch` for each thread's two blocks of scores and two of rows. */
void attend(const stored *query, const stored *key, const stored *value, stored *output, float *logsumexp, PACK_ARGUMENTS) {
    SET_UP;
#pragma omp parallel num_threads(threads)
    {
        float *scores = scratch + omp_get_thread_num() * most * 2 * (longest + wide), *room = scores + most * longest, *out = room + most * longest;
        operand *rows = (operand *)(out + most * wide);
        float shares[most];
        lay_out(p, key, 1, laid_out), lay_out(p, value, 0, laid_out + layout);
#pragma omp for collapse(2) schedule(dynamic)
        for (count key_head = 0; key_head < key_heads; key_head++)
            for (count index = 0; index < block_count; index++) {
                const struct view v = view_of(p, index, key_head);
                take(p, &v, query, rows);
                score(p, &v, rows, laid_out, scores);
                for (count row = 0; row < v.rows; row++) {
                    float *own = scores + row * v.columns, total = 0;
                    hide(&v, row, own);
                    const float largest = largest_of(own, v.columns);
#pragma omp simd reduction(+ : total)
                    for (count j = 0; j < v.columns; j++) total += own[j] = exp_of_negative((own[j] - largest) * scale);
                    shares[row] = 1 / total, logsumexp[place(p, &v, row)] = largest * scale + logf(total);
                }
                mix(p, &v, scores, laid_out + layout, room, out);
                for (count row = 0; row < v.rows; row++)
                    for (count d = 0, at = place(p, &v, row) * width; d < width; d++) output[at + d] = narrow(out[row * width + d] * shares[row]);
            }
    }
}

/* Three of each: layouts, and blocks of scores and of rows. `totals` is zeros of [lanes, dK or dV, key heads, padded rows, width]:
   each lane takes every so many blocks, so that no two threads add to one number. */
void attend_gradient(const stored *query, const stored *key, const stored *value, const stored *output, const float *logsumexp,
                     const stored *grad, stored *grad_query, float *totals, count lanes, PACK_ARGUMENTS) {
    SET_UP;
    const count size = key_heads * padded_rows * width;
#pragma omp parallel num_threads(threads)
    {
        float *weights = scratch + omp_get_thread_num() * most * 3 * (longest + wide), *slopes = weights + most * longest;
        float *room = slopes + most * longest, *spare = room + most * longest;
        operand *rows = (operand *)(spare + most * wide), *grads = rows + most * wide;
        lay_out(p, key, 1, laid_out), lay_out(p, value, 1, laid_out + layout), lay_out(p, key, 0, laid_out + 2 * layout);
#pragma omp for collapse(2)
        for (count key_head = 0; key_head < key_heads; key_head++)
            for (count lane = 0; lane < lanes; lane++)
                for (count index = lane; index < block_count; index += lanes) {
                    const struct view v = view_of(p, index, key_head);
                    float *grad_key = totals + 2 * lane * size + key_head * padded_rows * width;
                    take(p, &v, query, rows), take(p, &v, grad, grads);
                    score(p, &v, rows, laid_out, weights), score(p, &v, grads, laid_out + layout, slopes);
                    for (count row = 0; row < v.rows; row++) {
                        const count at = place(p, &v, row);
                        float *weight = weights + row * v.columns, *slope = slopes + row * v.columns, along = 0, offset = logsumexp[at];
#pragma omp simd reduction(+ : along)
                        for (count d = 0; d < width; d++) along += widen(grad[at * width + d]) * widen(output[at * width + d]);
                        hide(&v, row, weight);
#pragma omp simd
                        for (count j = 0; j < v.columns; j++)
                            slope[j] = (slope[j] - along) * scale * (weight[j] = exp_of_negative(weight[j] * scale - offset));
                    }
                    spread(p, &v, slopes, rows, room, spare, grad_key), spread(p, &v, weights, grads, room, spare, grad_key + size);
                    mix(p, &v, slopes, laid_out + 2 * layout, room, spare);
                    for (count row = 0; row < v.rows; row++)
                        for (count d = 0, at = place(p, &v, row) * width; d < width; d++) grad_query[at + d] = narrow(spare[row * width + d]);
                }
    }
}
