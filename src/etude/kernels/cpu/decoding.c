/* Decode attention: each row's one new token attends to its prompt and to its reply so far.
   `width` is head_dim, which must be a multiple of 8. */
#include "common.h"

#define TEAM 8
#define STRETCH 64

/* Scores a query against `length` keys, eight at a time. It may write up to seven extra scores, all for the last key. */
static void score(const float *query, const stored *keys, count length, count width, float *scores) {
    for (count start = 0; start < length; start += 8) {
        eight sums[8] = {0};
        const stored *key[8];
        for (int j = 0; j < 8; j++) key[j] = keys + MIN(start + j, length - 1) * width;
        for (count d = 0; d < width; d += 8)
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) sums[j] += *(const eight *)(query + d) * widen_eight(key[j] + d);
        const eight low = paired(paired(sums[0], sums[1]), paired(sums[2], sums[3]));
        const eight high = paired(paired(sums[4], sums[5]), paired(sums[6], sums[7]));
        *(eight *)(scores + start) = __builtin_shuffle(low, high, (lanes){0, 1, 2, 3, 8, 9, 10, 11}) +
                                     __builtin_shuffle(low, high, (lanes){4, 5, 6, 7, 12, 13, 14, 15});
    }
}

INLINE void mix_columns(const int vectors, const float *weights, const stored *values, count length, count width, float *out) {
    eight sums[8] = {0};
    for (count j = 0; j < length; j++)
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) sums[v] += weights[j] * widen_eight(values + j * width + 8 * v);
    for (int v = 0; v < vectors; v++) ((eight *)out)[v] += sums[v];
}

static void mix(const float *weights, const stored *values, count length, count width, float *out) {
    count d = 0;
    for (; d + 64 <= width; d += 64) mix_columns(8, weights, values + d, length, width, out + d);
    for (; d < width; d += 8) mix_columns(1, weights, values + d, length, width, out + d);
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
    EACH_STRETCH score(r->query, prompt + from * width, keys, width, r->scores + from);
    for (struct reader *r = readers; r < readers + size; r++) {
        float *scores = r->scores + r->start;
        const count seen = length - r->start + r->own;
        score(r->query, r->reply, r->own, width, r->scores + length);
        for (count j = 0; cap && j < seen; j++) scores[j] = cap * tanhf(scores[j] / cap);
        const float best = largest_of(scores, seen), largest = MAX(r->sink, best);
        float total = exp_of_negative(r->sink - largest);
#pragma omp simd reduction(+ : total)
        for (count j = 0; j < seen; j++) total += scores[j] = exp_of_negative(scores[j] - largest);
        totals[r - readers] = total;
    }
    for (struct reader *r = readers; r < readers + size; r++) mix(r->scores + length, r->reply + reply_values, r->own, width, r->out);
    EACH_STRETCH mix(r->scores + from, prompt + prompt_values + from * width, keys, width, r->out);
    for (count i = 0; i < size; i++)
        for (count d = 0; d < width; d++) readers[i].result[d] = narrow(readers[i].out[d] / totals[i]);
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
                    for (count d = 0; d < width; d++) query[d] = widen(queries[input * query_step + head * width + d]) * scale, query[width + d] = 0;
                }
                read_together(readers, size, prompt, prompt_values, length, reply_values, width, cap);
            }
        free(scratch);
    }
    free(order);
}
