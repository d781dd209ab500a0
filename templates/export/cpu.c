/* Runs a call on the CPU: chooses its tier, and supplies its threads and its workspace. */
#include <stdlib.h>

#include "okl_call.h"
#include "tiers.h"

#define STACK_WORKSPACE 16384
#define MOST_THREADS 4096

enum { AVX2 = 1, FMA3 = 2, F16C = 4, AVX512F = 8, AVX512BW = 16, AVX512DQ = 32, AVX512VL = 64, ASKED = 128 };

static const struct {
    const char *name;
    uint32_t features;
} tiers[] = {OKL_TIERS}; /* the oldest first */
enum { TIER_COUNT = sizeof tiers / sizeof *tiers };

#ifdef __x86_64__
#include <cpuid.h>

static uint32_t ask_processor(void) {
    unsigned a, b, c, d, basic, saved;
    if (!__get_cpuid(1, &a, &b, &basic, &d) || !(basic & bit_OSXSAVE) || !(basic & bit_AVX)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that the system preserves */
    if ((saved & 0x6) != 0x6 || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    const uint32_t narrow = (b & bit_AVX2 ? AVX2 : 0) | (basic & bit_FMA ? FMA3 : 0) | (basic & bit_F16C ? F16C : 0);
    if ((saved & 0xe0) != 0xe0) return narrow;
    return narrow | (b & bit_AVX512F ? AVX512F : 0) | (b & bit_AVX512BW ? AVX512BW : 0) |
           (b & bit_AVX512DQ ? AVX512DQ : 0) | (b & bit_AVX512VL ? AVX512VL : 0);
}
#else
/* aarch64 has one tier, NEON, without which no Linux program for it runs. */
static uint32_t ask_processor(void) { return 0; }
#endif

static int runs_here(int32_t tier) {
    static uint32_t known; /* asking can take microseconds in a virtual machine */
    uint32_t features = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!features) __atomic_store_n(&known, features = ask_processor() | ASKED, __ATOMIC_RELAXED);
    return (features & tiers[tier].features) == tiers[tier].features;
}

/* -1 unless the library has it, and the processor can run it. */
static int32_t tier_named(const char *name) {
    int32_t tier = TIER_COUNT - 1;
    while (tier >= 0 && (!runs_here(tier) || (name && strcmp(name, tiers[tier].name)))) tier--;
    return tier;
}

const char *okl_default_target(void) { return tiers[tier_named(0)].name; }

opkiln_status okl_check_context(okl_call *call) {
    const opkiln_context *context = call->context;
    if (context->threads < 1 || context->threads > MOST_THREADS)
        return OKL_REFUSE(call, "the context's threads is %d, but must be from 1 to %d.", (int)context->threads, MOST_THREADS);
    if (tier_named(context->cpu_target) >= 0) return OPKILN_OK;
    okl_say(call, "the context's cpu_target is '%s', but on this CPU the library has only", context->cpu_target);
    for (int32_t tier = 0; tier < TIER_COUNT && runs_here(tier); tier++) okl_say(call, "%s %s", tier ? "," : ":", tiers[tier].name);
    return OKL_REFUSE(call, ".");
}

void okl_pool_parallel(void (*worker)(void *), void *job, unsigned threads, unsigned flags);

static __thread const opkiln_context *running; /* an okl_parallel has no argument for it */

static void callers_parallel(void (*worker)(void *), void *job, unsigned threads, unsigned flags) {
    const opkiln_context *context = running;
    (void)flags;
    context->parallel_for(context->pool, worker, job, (int32_t)threads);
    running = context; /* a pool that steals work may have made another call on this thread */
}

int32_t okl_launch_item(okl_call *call, okl_context *inner, const okl_word *item) {
    const opkiln_context *context = call->context;
    okl_function *function = call->variant->functions[tier_named(context->cpu_target)];
    inner->threads = context->threads;
    inner->parallel = context->parallel_for ? callers_parallel : okl_pool_parallel;
    if (context->parallel_for) running = context;
    if (context->workspace || context->dry_run) return function(inner, 1, item);

    char small[STACK_WORKSPACE];
    inner->workspace = small;
    inner->workspace_size = sizeof small;
    int32_t status = function(inner, 1, item);
    if (status != OKL_NEEDS_WORKSPACE) return status;
    if (!(inner->workspace = malloc(inner->workspace_size = inner->workspace_needed))) return OKL_NO_MEMORY;
    status = function(inner, 1, item);
    free(inner->workspace);
    return status;
}
