// Matrix products over a tile of envs. A block of results stays in registers, of which AVX-512 has 32 and the others at least 16.

constexpr int SUMS = LANES == 16 ? 24 : 12;

// With AVX-512's bfloat16 instructions, a lane can hold a pair of factors. A pair's two products take the time of one,
// and are added up in float32. Only code that sets PAIRS uses these instructions.

// Rounds to bfloat16. The result's first half holds all of a, and its second half all of b.
INLINE f32 rounded(f32 a, f32 b);
INLINE f32 add_pairs(f32 a, f32 b, f32 sum);
#if LANES == 16
INLINE f32 rounded(f32 a, f32 b) { asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b)); return a; }
INLINE f32 add_pairs(f32 a, f32 b, f32 sum) { asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum; }
#endif

template <int... I> INLINE f32 pair(f32 a, f32 b, std::integer_sequence<int, I...>) {
    auto halves = bits<Vector<int16_t, 2 * LANES>>(rounded(a, b));
    return bits<f32>(SHUFFLE(halves, halves, (I / 2 + I % 2 * LANES)...));
}
INLINE f32 pair(f32 a, f32 b) { return pair(a, b, std::make_integer_sequence<int, 2 * LANES>()); }

template <bool PAIRS> INLINE f32 add_product(f32 a, f32 b, f32 sum) {
    if constexpr (PAIRS) return add_pairs(a, b, sum);
    else return fused_multiply_add(a, b, sum);
}

template <bool PAIRS, int ROWS, int COLUMNS, int64_t DEPTH, int64_t ROW_STRIDE, int64_t DEPTH_STRIDE, class Store>
INLINE void multiply_block(const float* weights, const f32* strip, Store store) {
    f32 sums[ROWS][COLUMNS];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = f32{};
    for (int64_t k = 0; k < DEPTH; k++)
        UNROLLED for (int r = 0; r < ROWS; r++) {
            f32 weight = splat(weights[r * ROW_STRIDE + k * DEPTH_STRIDE]);
            UNROLLED for (int c = 0; c < COLUMNS; c++)
                sums[r][c] = add_product<PAIRS>(weight, strip[k * COLUMNS + c], sums[r][c]);
        }
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int c = 0; c < COLUMNS; c++) store(r, c, sums[r][c]);
}

template <bool PAIRS, int64_t ROWS, int COLUMNS, int64_t DEPTH, int64_t ROW_STRIDE, int64_t DEPTH_STRIDE, class Store>
INLINE void multiply_strip(const float* weights, const f32* strip, Store store) {
    constexpr int HEIGHT = SUMS / COLUMNS < 8 ? SUMS / COLUMNS : 8;
    int64_t row = 0;
    auto put = [&](int r, int c, f32 sum) ALWAYS { store(row + r, c, sum); };
    for (; row + HEIGHT <= ROWS; row += HEIGHT)
        multiply_block<PAIRS, HEIGHT, COLUMNS, DEPTH, ROW_STRIDE, DEPTH_STRIDE>(weights + row * ROW_STRIDE, strip, put);
    if constexpr (ROWS % HEIGHT != 0)
        multiply_block<PAIRS, ROWS % HEIGHT, COLUMNS, DEPTH, ROW_STRIDE, DEPTH_STRIDE>(weights + row * ROW_STRIDE, strip, put);
}

constexpr int width(int64_t columns) { return columns % 3 == 0 ? 3 : 2 - columns % 2; }

// Calls store(row, column, sum over k of weights[row, k] * given(k, column)). `strip` has room for 3 * DEPTH vectors.
template <bool PAIRS, int64_t ROWS, int64_t DEPTH, int64_t COLUMNS, int64_t ROW_STRIDE, int64_t DEPTH_STRIDE, class Given, class Store>
OUTLINE void multiply(const float* weights, f32* strip, Given given, Store store) {
    constexpr int WIDTH = width(COLUMNS);
    for (int64_t column = 0; column < COLUMNS; column += WIDTH) {
        for (int64_t k = 0; k < DEPTH; k++)
            UNROLLED for (int c = 0; c < WIDTH; c++) strip[k * WIDTH + c] = given(k, column + c);
        multiply_strip<PAIRS, ROWS, WIDTH, DEPTH, ROW_STRIDE, DEPTH_STRIDE>(
            weights, strip, [&](int64_t row, int c, f32 sum) ALWAYS { store(row, column + c, sum); });
    }
}

// sums[row, feature] += sum over the tile's N envs and their columns of left(row, column) * right(feature, column).
// The rows of `sums` are padded to whole SPANs. `strip` has room for 3 * (ROWS + SPAN) vectors.
// With PAIRS, two neighbouring envs make a pair, so that one block transposes twice as many features.
template <bool PAIRS, int64_t ROWS, int64_t FEATURES, int64_t COLUMNS, int SPAN, int N, class Left, class Right>
OUTLINE void add_outer_products(float* sums, f32* strip, Tile tile, Left left, Right right) {
    constexpr int WIDTH = width(COLUMNS), VECTORS = SPAN / LANES, DEPTH = LANES / (1 + PAIRS);
    constexpr int64_t PADDED = (FEATURES + SPAN - 1) / SPAN * SPAN;
    const i32 counted = is_new<N>(tile);
    f32* const turned = strip + ROWS * WIDTH;
    for (int64_t column = 0; column < COLUMNS; column += WIDTH) {
        for (int64_t row = 0; row < ROWS; row++)
            UNROLLED for (int c = 0; c < WIDTH; c++) {
                f32 factors = where(counted, left(row, column + c), f32{});
                if constexpr (PAIRS) factors = rounded(factors, factors);
                memcpy((float*)strip + (row * WIDTH + c) * DEPTH, &factors, DEPTH * sizeof(float));
            }
        for (int64_t first = 0; first < FEATURES; first += SPAN) {
            for (int c = 0; c < WIDTH; c++)
                for (int v = 0; v < VECTORS; v += 1 + PAIRS) {
                    auto factors = [&](int i) ALWAYS {
                        int64_t feature = first + v * LANES + i;
                        bool real = PADDED == FEATURES || feature < FEATURES;
                        return real ? where(counted, right(feature, column + c), f32{}) : f32{};
                    };
                    f32 block[LANES];
                    UNROLLED for (int i = 0; i < LANES; i++) {
                        block[i] = factors(i);
                        if constexpr (PAIRS) block[i] = rounded(block[i], v + 1 < VECTORS ? factors(LANES + i) : f32{});
                    }
                    transpose_block(block);
                    UNROLLED for (int i = 0; i < LANES; i++)
                        if (v + i / DEPTH < VECTORS) turned[(c * DEPTH + i % DEPTH) * VECTORS + v + i / DEPTH] = block[i];
                }
            multiply_strip<PAIRS, ROWS, VECTORS, WIDTH * DEPTH, WIDTH * DEPTH, 1>(
                (const float*)strip, turned,
                [&](int64_t row, int v, f32 sum) ALWAYS { ((f32*)(sums + row * PADDED + first))[v] += sum; });
        }
    }
}
