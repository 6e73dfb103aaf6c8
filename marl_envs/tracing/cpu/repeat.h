// Takes a run of steps without returning to Python, and draws the random numbers that torch would draw for them.

// The start of a CPU generator's state in torch, which is a Mersenne Twister with `left - 1` unused words.
struct Twister { uint64_t seed; int32_t left, seeded; uint64_t next, words[624]; };
// Fills `target` with floats in [0, 1) if `range` is 0, and else with integers from `low` on. `bytes` is their size.
struct Draw { int64_t generator; char* target; int64_t count, bytes, low, range; };
struct Call { void (*function)(void*, void*, int); void* scratch; int64_t threads; void* arrays; };

INLINE uint64_t twist(uint64_t word, uint64_t next, uint64_t far) {
    return far ^ ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

static void take_words(Twister& twister, uint32_t* __restrict taken, int64_t count) {
    uint64_t* words = twister.words;
    while (count) {
        if (twister.left == 1) {
            for (int i = 0; i < 227; i++) words[i] = twist(words[i], words[i + 1], words[i + 397]);
            for (int i = 227; i < 623; i++) words[i] = twist(words[i], words[i + 1], words[i - 227]);
            words[623] = twist(words[623], words[0], words[396]);
            twister.left = 625, twister.next = 0;
        }
        const int64_t run = count < twister.left ? count : twister.left - 1;
        const uint64_t* from = words + twister.next;
        for (int64_t i = 0; i < run; i++) {
            uint32_t y = from[i];
            y ^= y >> 11, y ^= y << 7 & 0x9d2c5680, y ^= y << 15 & 0xefc60000;
            taken[i] = y ^ y >> 18;
        }
        twister.left -= run, twister.next += run, taken += run, count -= run;
    }
}

template <class T, int WORDS, class Convert>
INLINE void fill(const Draw& draw, Twister& twister, Convert convert) {
    uint32_t words[512 * WORDS];
    for (int64_t first = 0; first < draw.count; first += 512) {
        const int64_t run = draw.count - first < 512 ? draw.count - first : 512;
        T* target = (T*)draw.target + first;
        take_words(twister, words, run * WORDS);
        for (int64_t i = 0; i < run; i++) target[i] = convert(words + i * WORDS);
    }
}

extern "C" void draw_all(const Draw* draws, int64_t count, Twister* const* generators) {
    for (const Draw* each = draws; each < draws + count; each++) {
        const Draw draw = *each;
        Twister& twister = *generators[draw.generator];
        auto single = [](uint32_t* w) ALWAYS { return int32_t(*w & 0xffffff) * 0x1p-24f; };
        auto twice = [](uint32_t* w) ALWAYS { return int64_t(uint64_t(w[0] & 0x1fffff) << 32 | w[1]) * 0x1p-53; };
        auto whole = [&](uint32_t* w) ALWAYS { return *w % uint32_t(draw.range) + draw.low; };
        if (draw.bytes == 4) draw.range ? fill<int32_t, 1>(draw, twister, whole) : fill<float, 1>(draw, twister, single);
        else draw.range ? fill<int64_t, 1>(draw, twister, whole) : fill<double, 2>(draw, twister, twice);
    }
}

// Each step makes the next `per_step` of the `calls`, which write its row. The run ends after a step that sets either
// flag of its row. Returns how many steps were made.
extern "C" int64_t repeat(const Draw* draws, int64_t count, Twister* const* generators, const Call* calls,
                          int64_t per_step, int64_t team, int64_t steps, const char* row, int64_t row_size, int64_t flag) {
    for (int64_t step = 1; step <= steps; step++, row += row_size) {
        draw_all(draws, count, generators);
        for (const Call* last = calls + per_step; calls < last; calls++)
            calls->function(calls->arrays, calls->scratch, calls->threads < team ? calls->threads : team);
        if (row[0] || row[flag]) return step;
    }
    return steps;
}
