/* A fork-join pool. The caller takes any block that no worker has claimed, so a busy machine costs
 * at worst the serial time. Nothing is global, which makes fork and concurrent solves safe. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "internal.h"

/* Workers spin for this many yields before sleeping, since kernel calls come in bursts. */
#define YIELDS_BEFORE_SLEEP 400
#define ENTRIES_PER_POLL 20000000

typedef struct {
    cf_thread_pool *pool;
    pthread_t thread;
    atomic_bool pending;
} worker_slot;

struct cf_thread_pool {
    int threads, started;
    bool simd, avx512;
    bool (*poll)(void *);
    void *host;
    int64_t work, next_poll;
    cf_task task;
    void *job;
    int blocks;
    atomic_int unfinished;
    atomic_uint generation;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    double *scratch[CF_MAX_THREADS];
    int64_t scratch_length[CF_MAX_THREADS];
    worker_slot workers[CF_MAX_THREADS];
};

/* Starting at one's own block keeps each block in the same cache from one call to the next. */
static void run_pending_blocks(cf_thread_pool *pool, int first_block) {
    for (int i = 0; i < pool->threads; i++) {
        int block = (first_block + i) % pool->threads;
        if (atomic_exchange(&pool->workers[block].pending, false)) {
            pool->task(pool->job, block, pool->blocks);
            atomic_fetch_sub(&pool->unfinished, 1);
        }
    }
}

static void *run_worker(void *argument) {
    worker_slot *self = argument;
    cf_thread_pool *pool = self->pool;
    for (unsigned last_generation = 0;;) {
        for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool->generation == last_generation; i++)
            sched_yield();
        if (pool->generation == last_generation) {
            pthread_mutex_lock(&pool->lock);
            while (pool->generation == last_generation) pthread_cond_wait(&pool->wake, &pool->lock);
            pthread_mutex_unlock(&pool->lock);
        }
        last_generation = pool->generation;
        if (pool->closing) return NULL;
        run_pending_blocks(pool, (int)(self - pool->workers));
    }
}

static void wake_workers(cf_thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->generation++;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

int cf_count_blocks(const cf_thread_pool *pool, int64_t entries, int max_blocks) {
    int blocks = pool->threads < max_blocks ? pool->threads : max_blocks;
    if (entries / CF_BLOCK_ENTRIES < blocks) blocks = (int)(entries / CF_BLOCK_ENTRIES);
    return blocks > 1 ? blocks : 1;
}

int cf_run_parallel(cf_thread_pool *pool, int64_t entries, int max_blocks, cf_task task,
                    void *job) {
    int blocks = cf_count_blocks(pool, entries, max_blocks);
    if (blocks == 1) {
        task(job, 0, 1);
        return 1;
    }
    for (; pool->started < blocks; pool->started++) {
        worker_slot *worker = &pool->workers[pool->started];
        if (pthread_create(&worker->thread, NULL, run_worker, worker)) break;
    }
    pool->task = task;
    pool->job = job;
    pool->blocks = blocks;
    pool->unfinished = blocks;
    for (int block = 0; block < blocks; block++) pool->workers[block].pending = true;
    wake_workers(pool);
    run_pending_blocks(pool, 0);
    while (pool->unfinished) sched_yield();
    return blocks;
}

cf_thread_pool *cf_thread_pool_new(int threads, bool (*poll)(void *), void *host) {
    cf_thread_pool *pool = calloc(1, sizeof *pool);
    if (!pool) return NULL;
    pool->threads = threads < CF_MAX_THREADS ? threads : CF_MAX_THREADS;
    pool->started = 1;
    pool->poll = poll;
    pool->host = host;
    pool->next_poll = ENTRIES_PER_POLL;
    for (int i = 0; i < pool->threads; i++) pool->workers[i].pool = pool;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    cf_thread_pool_set_simd(pool, true);
    return pool;
}

void cf_thread_pool_free(cf_thread_pool *pool) {
    pool->closing = true;
    wake_workers(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    for (int i = 0; i < pool->threads; i++) free(pool->scratch[i]);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

double *const *cf_get_scratch(cf_thread_pool *pool, int blocks, int64_t length) {
    for (int block = 0; block < blocks; block++) {
        if (pool->scratch_length[block] >= length) continue;
        free(pool->scratch[block]);
        pool->scratch[block] = cf_allocate((size_t)length * sizeof(double));
        pool->scratch_length[block] = pool->scratch[block] ? length : 0;
        if (!pool->scratch[block]) return NULL;
    }
    return pool->scratch;
}

bool cf_thread_pool_set_simd(cf_thread_pool *pool, bool enabled) {
#ifdef __x86_64__
    pool->simd = enabled && __builtin_cpu_supports("avx2");
    pool->avx512 = pool->simd && __builtin_cpu_supports("avx512f");
#else
    (void)enabled;
#endif
    return pool->simd;
}

bool cf_uses_simd(const cf_thread_pool *pool) { return pool->simd; }

bool cf_uses_avx512(const cf_thread_pool *pool) { return pool->avx512; }

void cf_count_work(cf_thread_pool *pool, int64_t entries) { pool->work += entries; }

int64_t cf_thread_pool_get_work(const cf_thread_pool *pool) { return pool->work; }

bool cf_check_interrupt(cf_thread_pool *pool) {
    if (pool->work < pool->next_poll) return false;
    pool->next_poll = pool->work + ENTRIES_PER_POLL;
    return pool->poll(pool->host);
}
