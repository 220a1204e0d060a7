/* Sums by index, as plain loops that trust their indices. */
#include <stdint.h>

void add_at(float *restrict table, const int64_t *indices, const float *values, long count) {
    for (long i = 0; i < count; i++)
        for (long j = 0; j < WIDTH; j++)
            table[indices[i] * WIDTH + j] += values[i * WIDTH + j];
}

void cumsum(int64_t *restrict sums, const int64_t *values, long count) {
    int64_t sum = 0;
    for (long i = 0; i < count; i++)
        sums[i] = sum += values[i];
}
