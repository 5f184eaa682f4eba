/* Attention over packed sequences, forward and backward. A run is the rows of one prefix or of one branch. Each row
   attends to its own run up to itself, and to all of the run's prefix if it has one.
   Queries are taken in blocks, with the heads that share a KV head as extra rows. A block's scores are held whole.

   With P = softmax(scale Q K'):   output = P V      dV = P' grad      dS = P x (grad V' - sum(grad x output))
                                   dQ = scale dS K   dK = scale dS' Q */
#include "amx.h"

#define QUERIES PANEL

struct run { count start, length, prefix, padded_start; }; /* `prefix` is another run's index, or -1 */
struct block { count run, offset; };
struct pack { const struct run *runs; const struct block *blocks; count block_count, padded, longest, heads, num_kv_heads, width; };
struct part { count first, length, column; }; /* a range of padded keys that a block sees, and its first column of scores */

INLINE count padded(count length) { return (length + PANEL - 1) / PANEL * PANEL; }
INLINE count layout_of(const struct pack *p, count kv_head) { return kv_head * p->padded * padded(p->width) / PER_WORD; }

static void product(const word *a, count a_step, count a_depth_step, count rows, const word *panels, count panel_step,
                    count columns, count depth, float *c, count c_step, count add) {
#ifdef AMX
    enum { SLAB = 16 * LANES };
    word own[SLAB * SIDE] __attribute__((aligned(64))), tail[STEP] __attribute__((aligned(64)));
    for (count i = 0; i < rows; i += SIDE)
        for (count k = 0, words = words_in(depth); k < words || !k; k += SLAB) {
            const count thick = MIN(SLAB, words - k), whole = thick / LANES, tall = MIN(SIDE, rows - i);
            const struct rows left = a_depth_step == 1 ? take_rows((const stored *)(a + i * a_step + k), 2 * a_step, tall, 2 * thick, own, 0)
                                                       : take_columns(a + i + k * a_depth_step, a_depth_step, tall, thick, own);
            for (count j = 0; j < columns; j += PANEL) {
                const word *panel = panels + j / PANEL * panel_step + k * PANEL;
                const struct tile t = {.c = c + i * c_step + j, .c_step = c_step, .columns = MIN(PANEL, columns - j), .add = add || k};
                clear_square();
                add_to_square(left, panel, whole, (struct fetch){0});
                if (thick % LANES) { /* what lies past a panel's end may be NaN */
                    memset(tail, 0, sizeof tail);
                    memcpy(tail, panel + whole * STEP, thick % LANES * PANEL * sizeof(word));
                    add_to_square(packed_rows(own + whole * STEP), tail, 1, (struct fetch){0});
                }
                store_square(tall, &t);
            }
        }
#else
    for (count j = 0; j < columns; j += PANEL)
        for (count i = 0; i < rows; i += TILE) {
            struct tile t = {a + i * a_step, panels + j / PANEL * panel_step, c + i * c_step + j,
                             a_step, a_depth_step, c_step, words_in(depth), MIN(PANEL, columns - j), add, 0, NULL, 0};
            multiply_tile(MIN(TILE, rows - i), &t);
        }
#endif
}

/* Packs each KV head's states into panels: of keys for Q K' with `to_score`, and otherwise of head_dim for P V. */
static void lay_out(const struct pack *p, const stored *states, int to_score, word *out) {
    const count width = p->width, step = p->num_kv_heads * width;
#pragma omp for collapse(2)
    for (count head = 0; head < p->num_kv_heads; head++)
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

struct view { struct part parts[2]; count first_row, offset, rows, columns, sharers, kv_head; };

static struct view view_of(const struct pack *p, count index, count kv_head) {
    const struct run *run = p->runs + p->blocks[index].run, *prefix = run->prefix < 0 ? NULL : p->runs + run->prefix;
    const count offset = p->blocks[index].offset, queries = MIN(QUERIES, run->length - offset), sharers = p->heads / p->num_kv_heads;
    const count before = prefix ? padded(prefix->length) : 0;
    return (struct view){{{prefix ? prefix->padded_start : 0, prefix ? prefix->length : 0, 0}, {run->padded_start, offset + queries, before}},
                         run->start + offset, offset, queries * sharers, before + offset + PANEL, sharers, kv_head};
}

/* Returns the index of a block's row among the pack's (row, head) pairs. */
INLINE count place(const struct pack *p, const struct view *v, count row) {
    return (v->first_row + row / v->sharers) * p->heads + v->kv_head * v->sharers + row % v->sharers;
}

static void take(const struct pack *p, const struct view *v, const stored *from, operand *restrict to) {
    for (count row = 0; row < v->rows; row++)
        for (count d = 0, at = place(p, v, row) * p->width; d < p->width; d++) to[row * p->width + d] = as_operand(from[at + d]);
}

static void score(const struct pack *p, const struct view *v, const operand *rows, const word *keys, float *scores) {
    for (const struct part *part = v->parts; part < v->parts + 2; part++)
        product((const word *)rows, p->width / PER_WORD, 1, v->rows, keys + layout_of(p, v->kv_head) + part->first * p->width / PER_WORD,
                PANEL * p->width / PER_WORD, padded(part->length), p->width, scores + part->column, v->columns, 0);
}

static void hide(const struct view *v, count row, float *scores) {
    for (count j = v->parts[0].length; j < v->parts[1].column; j++) scores[j] = -INFINITY;
    for (count j = v->parts[1].column + v->offset + row / v->sharers + 1; j < v->columns; j++) scores[j] = -INFINITY;
}

static void mix(const struct pack *p, const struct view *v, const float *weights, const word *values, word *room, float *out) {
    const word *words = words_along(weights, v->rows, v->columns, room);
    for (const struct part *part = v->parts; part < v->parts + 2; part++)
        product(words + part->column / PER_WORD, v->columns / PER_WORD, 1, v->rows, values + layout_of(p, v->kv_head) + part->first * PANEL / PER_WORD,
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
                       count longest, count heads, count num_kv_heads, count width, float scale, word *laid_out, float *scratch, count threads
#define SET_UP const struct pack pack = {runs, blocks, block_count, padded_rows, longest, heads, num_kv_heads, width}, *p = &pack; \
               const count layout = layout_of(p, num_kv_heads), most = QUERIES * heads / num_kv_heads, wide = padded(width)

/* The forward pass. `query` and `output` are [rows, heads, width], and `key` and `value` [rows, num_kv_heads, width].
   `laid_out` has room for two packed layouts. `scratch` has, for each thread, two blocks of scores and two of rows. */
void attend(const stored *query, const stored *key, const stored *value, stored *output, float *logsumexp, PACK_ARGUMENTS) {
    SET_UP;
#pragma omp parallel num_threads(threads)
    {
        float *scores = scratch + omp_get_thread_num() * most * 2 * (longest + wide), *room = scores + most * longest, *out = room + most * longest;
        operand *rows = (operand *)(out + most * wide);
        float shares[most];
        configure_tiles();
        lay_out(p, key, 1, laid_out), lay_out(p, value, 0, laid_out + layout);
#pragma omp for collapse(2) schedule(dynamic)
        for (count kv_head = 0; kv_head < num_kv_heads; kv_head++)
            for (count index = 0; index < block_count; index++) {
                const struct view v = view_of(p, index, kv_head);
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
        release_tiles();
    }
}

/* The backward pass. It needs room for three layouts, and for three blocks of scores and three of rows for each thread.
   `totals` starts as zeros of [lanes, dK or dV, num_kv_heads, padded rows, width]. Each lane takes every `lanes`-th
   block, so that no two threads add to the same number. */
void attend_gradient(const stored *query, const stored *key, const stored *value, const stored *output, const float *logsumexp,
                     const stored *grad, stored *grad_query, float *totals, count lanes, PACK_ARGUMENTS) {
    SET_UP;
    const count size = num_kv_heads * padded_rows * width;
#pragma omp parallel num_threads(threads)
    {
        float *weights = scratch + omp_get_thread_num() * most * 3 * (longest + wide), *score_grads = weights + most * longest;
        float *room = score_grads + most * longest, *spare = room + most * longest;
        operand *rows = (operand *)(spare + most * wide), *grads = rows + most * wide;
        configure_tiles();
        lay_out(p, key, 1, laid_out), lay_out(p, value, 1, laid_out + layout), lay_out(p, key, 0, laid_out + 2 * layout);
#pragma omp for collapse(2)
        for (count kv_head = 0; kv_head < num_kv_heads; kv_head++)
            for (count lane = 0; lane < lanes; lane++)
                for (count index = lane; index < block_count; index += lanes) {
                    const struct view v = view_of(p, index, kv_head);
                    float *grad_key = totals + 2 * lane * size + kv_head * padded_rows * width;
                    take(p, &v, query, rows), take(p, &v, grad, grads);
                    score(p, &v, rows, laid_out, weights), score(p, &v, grads, laid_out + layout, score_grads);
                    for (count row = 0; row < v.rows; row++) {
                        const count at = place(p, &v, row);
                        float *weight = weights + row * v.columns, *score_grad = score_grads + row * v.columns, along = 0, offset = logsumexp[at];
#pragma omp simd reduction(+ : along)
                        for (count d = 0; d < width; d++) along += widen(grad[at * width + d]) * widen(output[at * width + d]);
                        hide(&v, row, weight);
#pragma omp simd
                        for (count j = 0; j < v.columns; j++)
                            score_grad[j] = (score_grad[j] - along) * scale * (weight[j] = exp_of_negative(weight[j] * scale - offset));
                    }
                    spread(p, &v, score_grads, rows, room, spare, grad_key), spread(p, &v, weights, grads, room, spare, grad_key + size);
                    mix(p, &v, score_grads, laid_out + 2 * layout, room, spare);
                    for (count row = 0; row < v.rows; row++)
                        for (count d = 0, at = place(p, &v, row) * width; d < width; d++) grad_query[at + d] = narrow(spare[row * width + d]);
                }
        release_tiles();
    }
}
