#define _DEFAULT_SOURCE
#include <sys/mman.h>

#include "internal.h"

#define HUGE_PAGE ((uintptr_t)1 << 21)

/* With small pages, page faults and TLB misses cost as much as several sweeps. */
void *cf_allocate(size_t bytes) {
    char *memory = calloc(bytes, 1);
#ifdef MADV_HUGEPAGE
    if (memory && bytes >= 2 * HUGE_PAGE) {
        size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
        madvise(memory + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

/* A shorter vector stays in the L2 cache under any access pattern. */
#define CACHED_VALUES 50000
#define SAMPLES 32

bool cf_is_scattered(const int32_t *columns, int64_t entries, int32_t states) {
    if (states < CACHED_VALUES || entries < 2 * CF_ENTRIES_AHEAD) return false;
    int far_count = 0;
    for (int i = 0; i < SAMPLES; i++) {
        const int32_t *sample = columns + cf_block_start(entries - CF_ENTRIES_AHEAD, i, SAMPLES);
        far_count += abs(sample[0] - sample[CF_ENTRIES_AHEAD - 1]) > states / 8;
    }
    return far_count > SAMPLES / 3;
}
