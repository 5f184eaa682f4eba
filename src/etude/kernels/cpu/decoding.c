/* Decode attention: each row's one new token attends to its prompt and to its reply so far.
   `width` is head_dim, which must be a multiple of 8. */
#include "words.h"

#define TEAM 8
#define STRETCH 64

/* A head is read a panel at a time, as two vectors, and what is left of it eight values at a time. bfloat16 widens most
   cheaply into the values at even places and those at odd ones, so a query and an output are held in that order too. */
#ifdef BFLOAT16
typedef uint32_t pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
INLINE vector half_of(const stored *panel, int half) {
    if (half) return (vector)(*(const pairs *)panel & 0xffff0000);
    return (vector)(*(const pairs *)panel << 16);
}
INLINE count held_at(count d, count width) { return d < width / PANEL * PANEL ? d / PANEL * PANEL + d % 2 * LANES + d % PANEL / 2 : d; }
#else
INLINE vector half_of(const stored *panel, int half) { return ((const vector *)panel)[half]; }
INLINE count held_at(count d, count width) { return d; }
#endif

INLINE eight folded(vector sums) {
#if LANES == 16
    return (eight)_mm512_castps512_ps256(sums) + (eight)_mm512_extractf64x4_pd((__m512d)sums, 1);
#else
    return sums;
#endif
}

/* Scores a query against `length` keys, eight at a time. It may write up to seven extra scores, all for the last key.
   Meanwhile it prefetches what lies `ahead` values past each key. */
static void score(const float *query, const stored *keys, count length, count width, float *scores, count ahead) {
    for (count start = 0; start < length; start += 8) {
        vector wide[8] = {0};
        eight sums[8];
        const stored *key[8];
        count d = 0;
        _Pragma("GCC unroll 8") for (int j = 0; j < 8; j++) key[j] = keys + MIN(start + j, length - 1) * width;
        for (; d + PANEL <= width; d += PANEL)
            _Pragma("GCC unroll 8") for (int j = 0; j < 8; j++) {
                __builtin_prefetch(key[j] + d + ahead, 0, 2);
                wide[j] += *(const vector *)(query + d) * half_of(key[j] + d, 0);
                wide[j] += *(const vector *)(query + d + LANES) * half_of(key[j] + d, 1);
            }
        _Pragma("GCC unroll 8") for (int j = 0; j < 8; j++) sums[j] = folded(wide[j]);
        for (; d < width; d += 8)
            _Pragma("GCC unroll 8") for (int j = 0; j < 8; j++) sums[j] += *(const eight *)(query + d) * widen_eight(key[j] + d);
        const eight low = paired(paired(sums[0], sums[1]), paired(sums[2], sums[3]));
        const eight high = paired(paired(sums[4], sums[5]), paired(sums[6], sums[7]));
        *(eight *)(scores + start) = __builtin_shuffle(low, high, (lanes){0, 1, 2, 3, 8, 9, 10, 11}) +
                                     __builtin_shuffle(low, high, (lanes){4, 5, 6, 7, 12, 13, 14, 15});
    }
}

INLINE void mix_panels(const int panels, const float *weights, const stored *values, count length, count width, float *out) {
    vector sums[8] = {0};
    for (count j = 0; j < length; j++, values += width)
        _Pragma("GCC unroll 8") for (int v = 0; v < 2 * panels; v++) sums[v] += weights[j] * half_of(values + v / 2 * PANEL, v % 2);
    _Pragma("GCC unroll 8") for (int v = 0; v < 2 * panels; v++) ((vector *)out)[v] += sums[v];
}

static void mix(const float *weights, const stored *values, count length, count width, float *out) {
    count d = 0;
    for (; d + 4 * PANEL <= width; d += 4 * PANEL) mix_panels(4, weights, values + d, length, width, out + d);
    for (; d + 2 * PANEL <= width; d += 2 * PANEL) mix_panels(2, weights, values + d, length, width, out + d);
    for (; d + PANEL <= width; d += PANEL) mix_panels(1, weights, values + d, length, width, out + d);
    for (; d < width; d += 8)
        for (count j = 0; j < length; j++) *(eight *)(out + d) += weights[j] * widen_eight(values + j * width + d);
}

/* A reader is one head of one row. It attends to its prompt from `start` on, and to the last `own` tokens of its reply. */
struct reader { float *query, *out, *scores; count start, own; const stored *reply; stored *result; float sink; };

/* Walks the prompt in stretches that stay in the L1 cache while every reader uses them. */
#define EACH_STRETCH \
    for (count at = 0; at < length; at += STRETCH) \
        for (struct reader *r = readers; r < readers + size; r++) \
            for (count from = MAX(at, r->start), keys = MIN(at + STRETCH, length) - from; keys > 0; keys = 0)

static void read_together(struct reader *readers, count size, const stored *prompt, count prompt_values, count length,
                          count reply_values, count width, float cap) {
    float totals[size];
    EACH_STRETCH score(r->query, prompt + from * width, keys, width, r->scores + from, r == readers ? STRETCH * width : prompt_values);
    for (struct reader *r = readers; r < readers + size; r++) {
        float *scores = r->scores + r->start;
        const count seen = length - r->start + r->own;
        /* The last head to read a reply's keys fetches the next reply's, and the others fetch its values. */
        const count to_next = r + 1 < readers + size ? r[1].reply - r->reply : 0;
        score(r->query, r->reply, r->own, width, r->scores + length, to_next ? to_next : reply_values);
        for (count j = 0; cap && j < seen; j++) scores[j] = cap * tanhf(scores[j] / cap);
        const float best = largest_of(scores, seen), largest = MAX(r->sink, best);
        float total = exp_of_negative(r->sink - largest);
#pragma omp simd reduction(+ : total)
        for (count j = 0; j < seen; j++) total += scores[j] = exp_of_negative(scores[j] - largest);
        totals[r - readers] = total;
        mix(r->scores + length, r->reply + reply_values, r->own, width, r->out);
    }
    EACH_STRETCH mix(r->scores + from, prompt + prompt_values + from * width, keys, width, r->out);
    for (count i = 0; i < size; i++)
        for (count d = 0; d < width; d++) readers[i].result[d] = narrow(readers[i].out[held_at(d, width)] / totals[i]);
}

/* Appends the new keys and values to the KV cache, and writes the attention's output to `outputs` [inputs, heads, width].
   `prompts` and `replies` are one layer's cache: [keys or values, slots or rows, num_kv_heads, room, width].
   `places` is [4, rows]: each row's prompt slot, its index in its group, its prompt's length and its offset in its reply.
   Rows with the same tokens so far share one input: `source` maps a row to its input, and `owner` an input to one row.
   A `cap` of 0 leaves the scores as they are. `sinks` is null, or for each head the score of a key whose value is 0. */
void decode(const stored *queries, count query_step, const stored *keys, count key_step, const stored *values,
            count value_step, const stored *prompts, count slots, count prompt_room, stored *replies, count capacity,
            count reply_room, const count *places, const count *source, count rows, const count *owner, count inputs,
            count heads, count num_kv_heads, count width, count window, float scale, float cap, const float *sinks, stored *outputs) {
    const count *slot_of = places, *prompt_length = places + 2 * rows, *offset = places + 3 * rows, sharers = heads / num_kv_heads;
    const count prompt_values = slots * num_kv_heads * prompt_room * width, reply_values = capacity * num_kv_heads * reply_room * width;
    for (count row = 0; row < rows; row++)
        for (count head = 0; head < num_kv_heads; head++) {
            stored *place = replies + ((row * num_kv_heads + head) * reply_room + offset[row]) * width;
            memcpy(place, keys + source[row] * key_step + head * width, width * sizeof(stored));
            memcpy(place + reply_values, values + source[row] * value_step + head * width, width * sizeof(stored));
        }
    /* Sort the inputs by slot, and split them into teams that each read one prompt together. */
    count *order = malloc((2 * inputs + 1) * sizeof(count)), *starts = order + inputs, teams = 0, placed = 0;
    const count team = MAX(1, MIN(TEAM, inputs * num_kv_heads / omp_get_max_threads())), room = prompt_room + reply_room + 8;
    for (count slot = 0; slot < slots; slot++)
        for (count input = 0, members = 0; input < inputs; input++)
            if (slot_of[owner[input]] == slot) {
                if (members++ % team == 0) starts[teams++] = placed;
                order[placed++] = input;
            }
    starts[teams] = placed;
#pragma omp parallel if (inputs * heads * width * room > 16 * WORTH_THREADS)
    {
        float *scratch = malloc(team * sharers * (room + 2 * width) * sizeof(float));
        struct reader readers[team * sharers];
#pragma omp for collapse(2) schedule(dynamic)
        for (count index = 0; index < teams; index++)
            for (count kv_head = 0; kv_head < num_kv_heads; kv_head++) {
                const count first = owner[order[starts[index]]], length = prompt_length[first];
                const count size = (starts[index + 1] - starts[index]) * sharers;
                const stored *prompt = prompts + (slot_of[first] * num_kv_heads + kv_head) * prompt_room * width;
                for (count i = 0; i < size; i++) {
                    const count input = order[starts[index] + i / sharers], row = owner[input], head = kv_head * sharers + i % sharers;
                    const count all = length + offset[row] + 1, seen = window ? MIN(window, all) : all, own = MIN(seen, offset[row] + 1);
                    float *query = scratch + i * (room + 2 * width);
                    readers[i] = (struct reader){query, query + width, query + 2 * width, length - (seen - own), own,
                                                 replies + ((row * num_kv_heads + kv_head) * reply_room + offset[row] + 1 - own) * width,
                                                 outputs + (input * heads + head) * width, sinks ? sinks[head] : -INFINITY};
                    for (count d = 0; d < width; d++) query[held_at(d, width)] = widen(queries[input * query_step + head * width + d]) * scale, query[width + d] = 0;
                }
                read_together(readers, size, prompt, prompt_values, length, reply_values, width, cap);
            }
        free(scratch);
    }
    free(order);
}
