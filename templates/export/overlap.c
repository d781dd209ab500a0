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
    term terms[2 * OPKILN_MAX_RANK + 2]; /* the longest step first */
} sum;

static void add_term(sum *to, int64_t step, int64_t most) {
    int32_t place = to->count++;
    for (; place && to->terms[place - 1].step < step; place--) to->terms[place] = to->terms[place - 1];
    to->terms[place] = (term){step, most};
}

/* Adds a term for each axis, and gives the tensor's first and last byte, relative to its data. */
static void add_axes(sum *to, const opkiln_tensor *tensor, int64_t *low, int64_t *high) {
    const int64_t size = opkiln_element_size(tensor->dtype);
    *low = 0, *high = size - 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        if (tensor->sizes[axis] < 2) continue;
        const int64_t step = tensor->strides[axis] * size, most = tensor->sizes[axis] - 1;
        *(step < 0 ? low : high) += step * most;
        add_term(to, step < 0 ? -step : step, most);
    }
}

int okl_overlaps_itself(const opkiln_tensor *tensor) {
    sum axes = {0};
    int64_t low, high, reach = opkiln_element_size(tensor->dtype);
    add_axes(&axes, tensor, &low, &high);
    while (axes.count--) {
        if (axes.terms[axes.count].step < reach) return 1;
        reach += axes.terms[axes.count].step * axes.terms[axes.count].most;
    }
    return 0;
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
int okl_may_overlap(const opkiln_tensor *first, const opkiln_tensor *second) {
    sum axes = {0}, merged = {0};
    int64_t low, high, second_low, second_high;
    add_axes(&axes, first, &low, &high);
    add_axes(&axes, second, &second_low, &second_high);
    const int64_t apart = (int64_t)((uintptr_t)second->data - (uintptr_t)first->data);
    if (apart > high - second_low || apart < low - second_high) return 0;
    for (const term *each = axes.terms; each < axes.terms + axes.count; each++) {
        if (merged.count && merged.terms[merged.count - 1].step == each->step) merged.terms[merged.count - 1].most += each->most;
        else merged.terms[merged.count++] = *each;
    }
    const int64_t slack = opkiln_element_size(first->dtype) + opkiln_element_size(second->dtype) - 2;
    int32_t work = 0;
    return may_reach(merged.terms, merged.count, apart + second_high - low, slack, &work);
}
