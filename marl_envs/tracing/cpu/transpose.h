// Computes target[env, step, feature] = source[step, feature, env], in square blocks that are transposed in registers.
// `step` and `pitch` are the source's first two strides, and `env` is the target's first.

template <class T>
static void transpose(const T* source, T* target,
                      int64_t envs, int64_t steps, int64_t features, int64_t step, int64_t pitch, int64_t env) {
    constexpr int N = sizeof(T) == 1 ? 16 : LANES * 4 / sizeof(T), AHEAD = 256 / sizeof(T);
    const int64_t length = steps * features;
    if (envs < N || length < N) {
        for (int64_t e = 0; e < envs; e++)
            for (int64_t t = 0; t < steps; t++)
                for (int64_t f = 0; f < features; f++) target[e * env + t * features + f] = source[t * step + f * pitch + e];
        return;
    }
    // The last block on each axis overlaps the one before it.
    for (int64_t next_env = 0; next_env < envs; next_env += N)
        for (int64_t next = 0; next < length; next += N) {
            int64_t e = next_env + N < envs ? next_env : envs - N, first = next + N < length ? next : length - N;
            int64_t feature = first % features;
            const T* from = source + first / features * step + e;
            Vector<T, N> rows[N];
            UNROLLED for (int i = 0; i < N; i++) {
                memcpy(rows + i, from + feature * pitch, sizeof *rows);
                if (++feature == features) feature = 0, from += step;
            }
            transpose_block(rows);
            UNROLLED for (int i = 0; i < N; i++) {
                T* to = target + (e + i) * env + first;
                __builtin_prefetch(to + AHEAD, 1);  // The processor does not follow this many rows by itself.
                memcpy(to, rows + i, sizeof *rows);
            }
        }
}

extern "C" void transpose(const void* source, void* target, int64_t bytes,
                          int64_t envs, int64_t steps, int64_t features, int64_t step, int64_t pitch, int64_t env) {
    if (bytes == 1) transpose((const int8_t*)source, (int8_t*)target, envs, steps, features, step, pitch, env);
    if (bytes == 4) transpose((const int32_t*)source, (int32_t*)target, envs, steps, features, step, pitch, env);
    if (bytes == 8) transpose((const int64_t*)source, (int64_t*)target, envs, steps, features, step, pitch, env);
}
