/* The row-wise steps between a layer's matmuls: RMSNorm, SwiGLU and rotary embeddings, and also softmax.
   Each is one fused kernel, where torch takes several passes. */
#include "common.h"

#define EACH_ROW(width) _Pragma("omp parallel for if (rows * width > WORTH_THREADS)") for (count row = 0; row < rows; row++)

INLINE float inverse_rms(const stored *x, count width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (count i = 0; i < width; i++) squares += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(squares / width + epsilon);
}

void norm(const stored *inputs, const float *gain, stored *restrict outputs, count rows, count width, float epsilon) {
    EACH_ROW(width) {
        const stored *x = inputs + row * width;
        const float scale = inverse_rms(x, width, epsilon);
        for (count i = 0; i < width; i++) outputs[row * width + i] = narrow(widen(x[i]) * scale * gain[i]);
    }
}

/* Computes RMSNorm's input gradient. With s = 1 / rms(x) and g = gain * grad, it is  s g - s^3 x mean(g x). */
void norm_gradient(const stored *inputs, const float *gain, const stored *grads, stored *restrict outputs, count rows,
                   count width, float epsilon) {
    EACH_ROW(width) {
        const stored *x = inputs + row * width, *grad = grads + row * width;
        const float scale = inverse_rms(x, width, epsilon);
        float along = 0;
#pragma omp simd reduction(+ : along)
        for (count i = 0; i < width; i++) along += gain[i] * widen(grad[i]) * widen(x[i]);
        along *= scale * scale / width;
        for (count i = 0; i < width; i++)
            outputs[row * width + i] = narrow(scale * (gain[i] * widen(grad[i]) - along * widen(x[i])));
    }
}

INLINE float sigmoid(float x) {
    const float small = exp_of_negative(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

void swiglu(const stored *gates, const stored *ups, count step, stored *restrict outputs, count rows, count width) {
    EACH_ROW(width) for (count i = 0; i < width; i++) {
        const float gate = widen(gates[row * step + i]);
        outputs[row * width + i] = narrow(gate * sigmoid(gate) * widen(ups[row * step + i]));
    }
}

void swiglu_gradient(const stored *gates, const stored *ups, count step, const stored *grads,
                     stored *restrict gate_grads, stored *restrict up_grads, count rows, count width) {
    EACH_ROW(width) {
#pragma omp simd
        for (count i = 0; i < width; i++) {
            const float gate = widen(gates[row * step + i]), open = sigmoid(gate), grad = widen(grads[row * width + i]);
            gate_grads[row * width + i] = narrow(grad * widen(ups[row * step + i]) * open * (1 + gate * (1 - open)));
            up_grads[row * width + i] = narrow(grad * gate * open);
        }
    }
}

void rotate(const stored *inputs, count step, const stored *cosines, const stored *sines, stored *restrict outputs,
            count rows, count heads, count width) {
    const count half = width / 2, all = heads * width;
    EACH_ROW(all) for (count head = 0; head < heads; head++) {
        const stored *x = inputs + row * step + head * width, *cos = cosines + row * width, *sin = sines + row * width;
        stored *out = outputs + row * all + head * width;
#pragma omp simd
        for (count i = 0; i < half; i++) {
            out[i] = narrow(widen(x[i]) * widen(cos[i]) + widen(x[i + half]) * widen(sin[i]));
            out[i + half] = narrow(widen(x[i + half]) * widen(cos[i + half]) + widen(x[i]) * widen(sin[i + half]));
        }
    }
}

/* Overwrites logits with the probabilities at a temperature. `facts` gets three numbers for each row: the largest
   logit, the log of the sum of e^((logit - largest) / temperature), and the entropy. */
#define BLOCK 512
void softmax(stored *logits, float *facts, count rows, count width, float temperature) {
    EACH_ROW(width) {
        stored *x = logits + row * width;
        const float inverse = 1 / temperature;
        const float largest = largest_stored(x, width);
        double total = 0, surprise = 0;
        for (count start = 0; start < width; start += BLOCK) {
            const count stop = MIN(start + BLOCK, width);
            float sum = 0, weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
            for (count j = start; j < stop; j++) {
                const float below = (widen(x[j]) - largest) * inverse, weight = exp_of_negative(below);
                sum += weight;
                weighted += weight * (below < -87 ? 0 : below);
#ifndef BFLOAT16
                x[j] = weight;
#endif
            }
            total += sum, surprise -= weighted;
        }
        const float share = 1 / total;
#ifdef BFLOAT16 /* the exponential is computed again, so that a probability is rounded only once */
        for (count j = 0; j < width; j++) x[j] = narrow(exp_of_negative((widen(x[j]) - largest) * inverse) * share);
#else
        for (count j = 0; j < width; j++) x[j] *= share;
#endif
        facts[3 * row] = largest, facts[3 * row + 1] = log(total), facts[3 * row + 2] = log(total) + surprise / total;
    }
}
