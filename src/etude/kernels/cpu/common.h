/* Every kernel is built twice: for float32 tensors, and with BFLOAT16 defined for bfloat16 ones. Both accumulate in
   float32. A sum is split between threads in a fixed way or not at all, so a result never depends on timing. */
#pragma once
#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#endif
#ifdef __AVX2__
#include <immintrin.h>
#endif
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WORTH_THREADS 16384

typedef int64_t count;
typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t lanes __attribute__((vector_size(32)));

/* Adds neighbouring lanes. In the result, two sums from `a` alternate with two from `b`. */
INLINE eight paired(eight a, eight b) {
    return __builtin_shuffle(a, b, (lanes){0, 2, 8, 10, 4, 6, 12, 14}) + __builtin_shuffle(a, b, (lanes){1, 3, 9, 11, 5, 7, 13, 15});
}

INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }

#ifdef BFLOAT16
typedef uint16_t stored;
INLINE float widen(stored value) { return from_bits((uint32_t)value << 16); }
INLINE stored narrow(float value) { /* rounds to nearest, with ties to even */
    uint32_t bits = to_bits(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
INLINE eight widen_eight(const stored *values) {
    typedef uint32_t words __attribute__((vector_size(32)));
#ifdef __AVX2__ /* gcc would widen each half by itself */
    return (eight)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)values)) << 16);
#else
    return (eight)((words){values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7]} << 16);
#endif
}
#else
typedef float stored;
INLINE float widen(stored value) { return value; }
INLINE stored narrow(float value) { return value; }
INLINE eight widen_eight(const stored *values) { return *(const eight *)values; }
#endif

#define LARGEST_OF(name, type, read)                                                                   \
    INLINE float name(const type *values, count length) {                                              \
        float most[16], largest = -INFINITY;                                                           \
        count i = 0;                                                                                   \
        for (int j = 0; j < 16; j++) most[j] = largest;                                                \
        for (; i + 16 <= length; i += 16)                                                              \
            _Pragma("omp simd") for (int j = 0; j < 16; j++) most[j] = MAX(read(values[i + j]), most[j]); \
        for (int j = 0; j < 16; j++) largest = MAX(most[j], largest);                                  \
        for (; i < length; i++) largest = MAX(read(values[i]), largest);                               \
        return largest;                                                                                \
    }
LARGEST_OF(largest_of, float, +)
LARGEST_OF(largest_stored, stored, widen)

/* Returns e^x for x <= 0, in a form that the compiler can vectorise: 2^n e^r, with Taylor's series for
   |r| <= ln 2 / 2. The result is exactly 0 below -87, and keeps NaN. */
INLINE float exp_of_negative(float x) {
    float shifted = x * 1.442695041f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    float r = (x - n * 0.693145752f) - n * 1.42860677e-6f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
    return x < -87 ? 0 : series * from_bits((to_bits(shifted) + 127) << 23);
}
