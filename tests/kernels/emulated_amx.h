/* AMX's instructions in software, so that any CPU with AVX-512 BF16 can test the kernels that use them.
   It knows only the shape that Etude configures: eight registers of 16 rows by 64 bytes. */
#include <immintrin.h>
#include <string.h>

#define __AMX_BF16__ 1
__asm__(".macro ldtilecfg shapes:vararg\n.endm");

static __thread union { __m512 rows[16]; int pairs[16][16]; } tiles[8];

static inline void load_tile(int tile, const void *from, long stride) {
    for (int row = 0; row < 16; row++) memcpy(&tiles[tile].rows[row], (const char *)from + row * stride, 64);
}

static inline void store_tile(int tile, void *to, long stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)to + row * stride, &tiles[tile].rows[row], 64);
}

static inline void multiply_tiles(int sums, int left, int right) {
    for (int step = 0; step < 16; step++)
        for (int row = 0; row < 16; row++)
            tiles[sums].rows[row] = _mm512_dpbf16_ps(
                tiles[sums].rows[row], (__m512bh)_mm512_set1_epi32(tiles[left].pairs[row][step]), (__m512bh)tiles[right].rows[step]);
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadd load_tile
#define _tile_stream_loadd load_tile
#define _tile_stored store_tile
#define _tile_dpbf16ps multiply_tiles
#define _tile_zero(tile) memset(&tiles[tile], 0, sizeof tiles[tile])
#define _tile_release() memset(tiles, 0xff, sizeof tiles)
