/* A hash table from non-zero 64-bit keys to non-negative integers, with linear probing. */
#ifndef CMDPFAST_HASH_TABLE_H
#define CMDPFAST_HASH_TABLE_H

#include "internal.h"

/* Fibonacci hashing: the high bits of a product with 2^64 / golden ratio are nearly uniform. */
#define CF_HASH_MULTIPLIER UINT64_C(0x9E3779B97F4A7C15)

typedef struct {
    uint64_t key; /* 0 if unused */
    int32_t value;
} cf_hash_entry;

typedef struct {
    cf_hash_entry *entries;
    int bits; /* the capacity is 2^bits */
    int64_t count;
} cf_hash_table;

CF_INLINE cf_hash_entry *cf_hash_find(const cf_hash_table *table, uint64_t key) {
    /* The second product keeps arithmetic progressions of keys from forming clusters. */
    const uint64_t product = key * CF_HASH_MULTIPLIER, mask = ((uint64_t)1 << table->bits) - 1;
    uint64_t index = (product ^ product >> 32) * CF_HASH_MULTIPLIER >> (64 - table->bits);
    while (table->entries[index].key != key && table->entries[index].key)
        index = (index + 1) & mask;
    return &table->entries[index];
}

/* Also initialises a zeroed table. Returns false, and changes nothing, if allocation fails. */
static inline bool cf_hash_resize(cf_hash_table *table, int bits) {
    cf_hash_table resized = {cf_allocate(sizeof(cf_hash_entry) << bits), bits, table->count};
    if (!resized.entries) return false;
    for (int64_t i = 0; table->entries && i < (int64_t)1 << table->bits; i++)
        if (table->entries[i].key)
            *cf_hash_find(&resized, table->entries[i].key) = table->entries[i];
    free(table->entries);
    *table = resized;
    return true;
}

/* The value of `key`, which becomes `value` if the key is new; -1 if allocation fails. */
CF_INLINE int32_t cf_hash_get_or_insert(cf_hash_table *table, uint64_t key, int32_t value) {
    cf_hash_entry *entry = cf_hash_find(table, key);
    if (entry->key) return entry->value;
    *entry = (cf_hash_entry){key, value};
    const bool is_half_full = 2 * ++table->count > (int64_t)1 << table->bits;
    return is_half_full && !cf_hash_resize(table, table->bits + 1) ? -1 : value;
}

#endif
