/* Whether tensors share bytes. Slices of one buffer often interleave without doing so, as keys and values in a
 * cache do, so comparing their ranges is not enough. */
#include "front.h"

#define MOST_WORK 100000 /* the exact test is exponential at worst */

/* The offsets step * n, for n from 0 to most. */
typedef struct {
    int64_t step, most;
} term;

typedef struct {
    int32_t count;
    term terms[2 * OKL_MOST_AXES]; /* the longest step first */
} sum;

static void add_term(sum *to, int64_t step, int64_t most) {
    int32_t place = to->count++;
    for (; place && to->terms[place - 1].step < step; place--) to->terms[place] = to->terms[place - 1];
    to->terms[place] = (term){step, most};
}

/* Adds a term for each axis, and gives the tensor's first and last byte, relative to its data. */
static void add_axes(sum *to, const okl_tensor *tensor, int64_t *low, int64_t *high) {
    *low = 0, *high = tensor->element_size - 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        if (tensor->sizes[axis] < 2) continue;
        const int64_t step = tensor->strides[axis], most = tensor->sizes[axis] - 1;
        *(step < 0 ? low : high) += step * most;
        add_term(to, step < 0 ? -step : step, most);
    }
}

/* Also notes the range of bytes that it reaches. */
static bool overlaps_itself(okl_access *access) {
    sum axes;
    int64_t low, high, reach = access->tensor->element_size;
    axes.count = 0;
    add_axes(&axes, access->tensor, &low, &high);
    access->start = (uintptr_t)access->tensor->data + low;
    access->end = (uintptr_t)access->tensor->data + high + 1;
    while (access->is_written && axes.count--) {
        if (axes.terms[axes.count].step < reach) return true;
        reach += axes.terms[axes.count].step * axes.terms[axes.count].most;
    }
    return false;
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

/* Whether the terms can add up to something from `target - slack` to `target`, or finding out takes too long. */
static int may_reach(const term *terms, int32_t count, int64_t target, int64_t slack, int32_t *work) {
    if (!count || !terms->step) return target <= slack;
    int64_t rest = slack, divisor = terms->step;
    for (int32_t n = 1; n < count; n++) {
        rest += terms[n].step * terms[n].most;
        divisor = common_divisor(divisor, terms[n].step);
    }
    if (target % divisor > slack) return 0;
    int64_t n = target / terms->step < terms->most ? target / terms->step : terms->most;
    for (; n >= 0 && target - n * terms->step <= rest; n--)
        if (++*work > MOST_WORK || may_reach(terms + 1, count - 1, target - n * terms->step, slack, work)) return 1;
    return 0;
}

/* They share a byte if a walk up from the first's lowest byte can meet one down from the second's highest. */
static bool may_overlap(const okl_tensor *first, const okl_tensor *second) {
    sum axes = {0}, merged = {0};
    int64_t low, high, second_low, second_high;
    add_axes(&axes, first, &low, &high);
    add_axes(&axes, second, &second_low, &second_high);
    const int64_t apart = (int64_t)((uintptr_t)second->data - (uintptr_t)first->data);
    for (const term *next = axes.terms; next < axes.terms + axes.count; next++) {
        if (merged.count && merged.terms[merged.count - 1].step == next->step) merged.terms[merged.count - 1].most += next->most;
        else merged.terms[merged.count++] = *next;
    }
    const int64_t slack = first->element_size + second->element_size - 2;
    int32_t work = 0;
    return may_reach(merged.terms, merged.count, apart + second_high - low, slack, &work);
}

static int64_t end_of_run(const okl_access *accesses, int64_t first, int64_t count) {
    int64_t end = first < count ? first + 1 : count;
    while (end < count && accesses[end - 1].start <= accesses[end].start) end++;
    return end;
}

/* By `start`, into either array. It merges the runs that are there, as a list's tensors mostly lie in order. */
static okl_access *sorted(okl_access *from, okl_access *to, int64_t count) {
    while (end_of_run(from, 0, count) < count) {
        for (int64_t next = 0; next < count;) {
            const int64_t middle = end_of_run(from, next, count), end = end_of_run(from, middle, count);
            int64_t left = next, right = middle;
            while (left < middle && right < end) {
                const bool takes_right = from[right].start < from[left].start;
                to[next++] = from[takes_right ? right : left];
                right += takes_right, left += !takes_right;
            }
            while (next < end) to[next++] = from[left < middle ? left++ : right++];
        }
        okl_access *spare = from;
        from = to, to = spare;
    }
    return from;
}

bool okl_find_overlap(okl_access *accesses, int64_t count, const okl_tensor *pair[2]) {
    int64_t kept = 0;
    for (okl_access *access = accesses; access < accesses + count; access++) {
        if (okl_is_empty(access->tensor)) continue;
        pair[0] = pair[1] = access->tensor;
        if (overlaps_itself(access)) return true;
        if (access->tensor->data) accesses[kept++] = *access; /* a dry run has none */
    }
    accesses = sorted(accesses, accesses + count, kept);
    /* Only the ranges since the last gap can meet this one, and readers may meet each other freely. */
    uintptr_t reach = 0, written_reach = 0;
    for (const okl_access *access = accesses, *after_gap = accesses; access < accesses + kept; access++) {
        if (access->start >= reach) after_gap = access;
        const bool may_meet = access->is_written || access->start < written_reach;
        for (const okl_access *earlier = after_gap; may_meet && earlier < access; earlier++) {
            if (earlier->end <= access->start || !(access->is_written || earlier->is_written)) continue;
            pair[!access->is_written] = access->tensor, pair[access->is_written] = earlier->tensor;
            if (may_overlap(pair[0], pair[1])) return true;
        }
        if (access->end > reach) reach = access->end;
        if (access->is_written && access->end > written_reach) written_reach = access->end;
    }
    return false;
}
