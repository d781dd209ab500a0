/* A block's share of an item, and what its threads do together.
 *
 * A block is cut into teams, and a team works on one row at a time, a chunk of columns at a time. In a chunk, each
 * member has a few slots, and each slot is a pack of neighbouring columns. Neighbouring members have neighbouring packs. */
#ifndef OKL_SIMT_WORKER_H
#define OKL_SIMT_WORKER_H

#include "values.h"

enum { OKL_MOST_WARPS = 32, OKL_FOLD_BYTES = 2 * OKL_MOST_WARPS * 8 }; /* of shared memory, for each reduction */

/* Returns number % size, and divides `number`. A 64-bit division is a long routine, and is next to never needed. */
OKL_DEVICE int64_t okl_take_index(int64_t &number, int64_t size) {
    uint64_t rest = number, quotient = 0;
    if ((number | size) >> 32) {
        OKL_ROLLED for (int32_t bit = 62; bit >= 0; bit--)
            if (rest >> bit >= (uint64_t)size) rest -= (uint64_t)size << bit, quotient |= (uint64_t)1 << bit;
    } else {
        quotient = (uint32_t)number / (uint32_t)size;
        rest = (uint32_t)number - (uint32_t)quotient * (uint32_t)size;
    }
    number = quotient;
    return rest;
}

/* A reduction's value so far. */
enum { OKL_SUM, OKL_AMAX, OKL_AMIN };
template <int Op, class T> struct okl_fold {
    static constexpr int dtype = sizeof(T) == 4 ? OKL_FLOAT32 : OKL_INT64;
    T value;

    OKL_DEVICE okl_fold() {
        if constexpr (sizeof(T) == 4) value = okl_float(Op == OKL_SUM ? 0 : Op == OKL_AMAX ? 0xff800000 : 0x7f800000);
        else value = Op == OKL_SUM ? 0 : Op == OKL_AMAX ? INT64_MIN : INT64_MAX;
    }

    OKL_DEVICE void take(T x) {
        if constexpr (Op == OKL_AMAX) value = okl_maximum(value, x);
        else if constexpr (Op == OKL_AMIN) value = okl_minimum(value, x);
        else if constexpr (sizeof(T) == 4) value += x;
        else value = (T)((uint64_t)value + (uint64_t)x);
    }

    OKL_DEVICE void take_from_lane(const okl_thread &thread, int32_t distance) {
        if constexpr (sizeof(T) == 4) {
            take(okl_float(thread.exchange(okl_bits(value), distance)));
        } else {
            const uint64_t high = thread.exchange((uint32_t)(value >> 32), distance);
            take((T)(high << 32 | thread.exchange((uint32_t)value, distance)));
        }
    }

    OKL_DEVICE void leave(char *slots, int32_t warp) const { *(T *)(slots + 8 * warp) = value; }
    OKL_DEVICE void take_left(const char *slots, int32_t warp) { take(*(const T *)(slots + 8 * warp)); }
};

struct okl_worker : okl_job {
    const okl_thread &thread;
    int32_t team_size, teams, team, member, row_worker, row_workers;
    int32_t turn = 0; /* reductions use two sets of slots in turn, so that each needs only one barrier */
    int64_t rows, first_column, end_column;

    OKL_DEVICE okl_worker(const okl_launch &all, const okl_thread &self) : okl_job(all, self.block()), thread(self) {
        const int64_t shape = form_word(OKL_STEP_ROWS), span = form_word(OKL_STEP_COLUMNS);
        team_size = (int32_t)shape & 0xffff, teams = (int32_t)shape >> 16;
        team = thread.index() >> (int32_t)(shape >> 32), member = thread.index() - team * team_size;
        rows = form_word(OKL_ROWS), row_workers = (int32_t)form_word(OKL_ROW_WORKERS);
        const int32_t column_worker = (uint32_t)worker / (uint32_t)row_workers;
        row_worker = worker - column_worker * row_workers;
        first_column = column_worker * span;
        end_column = width() - first_column < span ? width() : first_column + span;
    }

    OKL_DEVICE int64_t first_row() const { return row_worker * teams; }
    OKL_DEVICE int32_t row_step() const { return row_workers * teams; }

    /* Takes a row's index along an axis out of its number, from the last axis to the first. */
    OKL_DEVICE int64_t take_index(int64_t &row, int32_t axis) const {
        return axis ? okl_take_index(row, form_word(OKL_SIZES + axis)) : row;
    }
    OKL_DEVICE int64_t stride(int32_t operand, int32_t axis) const { return view_word(operand, OKL_STRIDES + axis); }

    /* How many columns of a chunk lie at or after `column`. */
    OKL_DEVICE int32_t columns_left(int64_t column, int32_t chunk) const {
        return end_column - column < chunk ? (int32_t)(end_column - column) : chunk;
    }

    /* Where this worker's own row of terms begins, for a gradient that each worker sums. */
    OKL_DEVICE int64_t own_terms(int32_t operand, int32_t lanes) const {
        return address(operand) + (mode(operand) == OKL_EACH_WORKER ? row_worker * width() * (4 * lanes) : 0);
    }

    /* A row's share of a summed gradient. The sums stay in registers if every row meets the same columns there. */
    template <int Count>
    OKL_DEVICE void add_terms(int32_t operand, const float *values, float *sums, int64_t at, bool streams, int64_t row) const {
        const bool adds = mode(operand) == OKL_EACH_WORKER, in_memory = streams || !adds;
        if (in_memory) {
            okl_pack<OKL_FLOAT32, Count> earlier;
            earlier.load(at, adds & (row != first_row()));
            OKL_UNROLL for (int n = 0; n < Count; n++) sums[n] = earlier[n];
        }
        OKL_UNROLL for (int n = 0; n < Count; n++) sums[n] += values[n];
        okl_store<OKL_FLOAT32, Count>(sums, at, in_memory);
    }

    /* Gives each run of `size` threads the reductions over it. `first` is the run's first thread. */
    template <class... Folds> OKL_DEVICE void combine(int32_t first, int32_t size, Folds &...folds) {
        int32_t distance = (size < OKL_WARP ? size : OKL_WARP) / 2;
        OKL_ROLLED for (; distance; distance >>= 1) (folds.take_from_lane(thread, distance), ...);
        if (size <= OKL_WARP) return;
        char *const slots = thread.shared() + turn - OKL_FOLD_BYTES;
        turn ^= OKL_FOLD_BYTES / 2;
        int32_t n = 0;
        if (!(thread.index() & (OKL_WARP - 1))) (folds.leave(slots + ++n * OKL_FOLD_BYTES, (uint32_t)thread.index() / OKL_WARP), ...);
        thread.barrier();
        ((folds = Folds()), ...);
        uint32_t warp = (uint32_t)first / OKL_WARP;
        OKL_ROLLED do {
            n = 0;
            (folds.take_left(slots + ++n * OKL_FOLD_BYTES, warp), ...);
        } while (++warp < (uint32_t)(first + size) / OKL_WARP);
    }
    template <class... Folds> OKL_DEVICE void across_team(Folds &...folds) { combine(thread.index() - member, team_size, folds...); }
    template <class... Folds> OKL_DEVICE void across_block(Folds &...folds) { combine(0, thread.count(), folds...); }

    /* A whole-tensor reduction is left by each worker of one kernel, and finished by every block that needs it. */
    template <class Fold> OKL_DEVICE void leave_partial(int32_t total, const Fold &fold) const {
        okl_store_one<Fold::dtype>(fold.value, partial_address(total, worker), thread.index() == 0);
    }
    template <class Fold> OKL_DEVICE void take_partial(int32_t total, int32_t of_worker, Fold &fold) const {
        fold.take(okl_load_one<Fold::dtype>(partial_address(total, of_worker), true));
    }

    /* Adds up the teams' sums of a gradient over their rows, and stores them as this worker's terms. */
    template <int Slots, int Count> OKL_DEVICE void leave_sums(int32_t operand, int32_t lanes, const float (&sums)[Slots][Count]) const {
        struct alignas(Count >= 4 ? 16 : 4 * Count) pack { float values[Count]; };
        thread.barrier();
        OKL_UNROLL for (int slot = 0; slot < Slots; slot++) {
            pack &to = ((pack *)thread.shared())[(team * Slots + slot) * team_size + member];
            OKL_UNROLL for (int n = 0; n < Count; n++) to.values[n] = sums[slot][n];
        }
        float *const all = (float *)thread.shared();
        OKL_ROLLED for (int32_t half = teams / 2 * team_size * Slots * Count; thread.barrier(), half >= team_size * Slots * Count; half >>= 1)
            OKL_ROLLED for (int32_t n = thread.index(); n < half; n += thread.count()) all[n] += all[n + half];
        const int64_t terms = own_terms(operand, lanes) + first_column * (4 * lanes);
        OKL_ROLLED for (int32_t n = thread.index(); n < (int32_t)(end_column - first_column) * lanes; n += thread.count())
            okl_store_one<OKL_FLOAT32>(all[n], terms + 4 * n, true);
    }
};

#endif
