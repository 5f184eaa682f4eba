/* One step of the gated delta rule, which reads each state from memory once. All tensors are float32. */
#include "common.h"

INLINE float inverse_length(const float *values, count length) {
    float squares = 1e-6f;
    for (count i = 0; i < length; i++) squares += values[i] * values[i];
    return 1 / sqrtf(squares);
}

/* The shapes are those of `delta_step` in kernels/plain.py. No row may write a state that another row reads. */
void delta_step(float *states, const count *reads, const count *writes, const float *queries, const float *keys,
                const float *values, const float *log_decays, const float *strengths, float *outputs, count rows,
                count key_heads, count heads, count key_dim, count value_dim) {
#pragma omp parallel for if (rows * heads * key_dim * value_dim > WORTH_THREADS)
    for (count line = 0; line < rows * heads; line++) {
        const count row = line / heads, head = line % heads, shared = (row * key_heads + head / (heads / key_heads)) * key_dim;
        const float *old = states + (reads[row] * heads + head) * key_dim * value_dim, *query = queries + shared, *key = keys + shared;
        float *new = states + (writes[row] * heads + head) * key_dim * value_dim, change[value_dim], output[value_dim];
        const float decay = expf(log_decays[line]), key_scale = inverse_length(key, key_dim);
        const float query_scale = inverse_length(query, key_dim) / sqrtf(key_dim);
        for (count j = 0; j < value_dim; j++) change[j] = output[j] = 0;
        for (count i = 0; i < key_dim; i++) {
            const float along = key[i];
#pragma omp simd
            for (count j = 0; j < value_dim; j++) change[j] += along * old[i * value_dim + j];
        }
        for (count j = 0; j < value_dim; j++)
            change[j] = strengths[line] * key_scale * (values[line * value_dim + j] - decay * key_scale * change[j]);
        for (count i = 0; i < key_dim; i++) {
            const float along = key[i], asked = query[i] * query_scale;
#pragma omp simd
            for (count j = 0; j < value_dim; j++) {
                const float entry = decay * old[i * value_dim + j] + along * change[j];
                new[i * value_dim + j] = entry, output[j] += asked * entry;
            }
        }
        memcpy(outputs + line * value_dim, output, sizeof(output));
    }
}
