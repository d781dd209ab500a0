/* One small pool of sleeping threads, for callers that bring no okl_parallel of their own. */
#include <pthread.h>
#include <signal.h>

#include "abi.h"

static struct pool {
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_idle;
    void (*worker)(void *);
    void *job;
    unsigned started, wanted, working;
    int in_use;
} pool;

static void reset(void) {
    pool = (struct pool){
        .lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER, .is_idle = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void start(void) {
    reset();
    pthread_atfork(0, 0, reset); /* a forked child has none of the threads */
}

static void *help(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (!pool.wanted) pthread_cond_wait(&pool.has_work, &pool.lock);
        pool.wanted--;
        pool.working++;
        pthread_mutex_unlock(&pool.lock);
        pool.worker(pool.job);
        pthread_mutex_lock(&pool.lock);
        if (!--pool.working) pthread_cond_signal(&pool.is_idle);
    }
    return unused;
}

static void grow(unsigned helpers) {
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.started < helpers && !pthread_create(&thread, 0, help, 0); pool.started++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

OKL_EXPORT void okl_pool_parallel(void (*worker)(void *), void *job, unsigned threads, unsigned flags) {
    (void)flags;
    pthread_mutex_lock(&pool.lock);
    if (pool.in_use) { /* the cores are busy already, so this caller works alone */
        pthread_mutex_unlock(&pool.lock);
        worker(job);
        return;
    }
    if (pool.started < threads - 1) grow(threads - 1);
    pool.in_use = 1;
    pool.worker = worker;
    pool.job = job;
    pool.wanted = threads - 1;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.has_work);

    worker(job);

    pthread_mutex_lock(&pool.lock);
    pool.wanted = 0; /* no work is left for a helper that has not woken yet */
    while (pool.working) pthread_cond_wait(&pool.is_idle, &pool.lock);
    pool.in_use = 0;
    pthread_mutex_unlock(&pool.lock);
}
