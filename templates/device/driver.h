/* The host's side of every device library: turns a call's items into launches (launch.h).
 *
 * It allocates nothing and waits for nothing. Partial results have fixed places in the caller's workspace and
 * are combined in a fixed order, so the same call on the same chip gives the same bits. */
#ifndef OKL_DEVICE_DRIVER_H
#define OKL_DEVICE_DRIVER_H

#include "abi.h"
#include "launch.h"

struct okl_operand {
    int32_t buffer, dtype, size, lanes;
};

/* How a template family shares an item among workers. Every worker must have some work. */
struct okl_cut {
    int64_t step_rows, step_columns, row_workers, column_workers;
    int32_t kind; /* below 64. Items of different kinds go in different launches */
};

struct okl_kernel {
    void (*start)(okl_context *context, int32_t kind, const okl_launch &launch);
    void (*values)(const okl_word *scalars, const int64_t *extents, int64_t *words);
    int32_t value_words;
    bool runs_once; /* one job for each item */
};

struct okl_item;

struct okl_routine {
    int32_t buffer_count, scalar_count, extent_count, operand_count, kernel_count, total_count;
    const okl_operand *operands;
    const okl_kernel *kernels;
    okl_cut (*cut)(const okl_context *context, const okl_item &item);
    void (*start_sum)(okl_context *context, const okl_launch &sum);
    const char *(*launch_error)(okl_context *context); /* NULL if the launch just made went well */
};

static inline int64_t okl_pieces(int64_t whole, int64_t piece) { return (whole + piece - 1) / piece; }
static inline int64_t okl_lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t okl_greater(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t okl_aligned(int64_t bytes) { return okl_pieces(bytes, 256) * 256; }

struct okl_item {
    const okl_routine &routine;
    const okl_word *words;
    const int64_t *sizes;
    int64_t width, rank, rows;

    okl_item(const okl_routine &owner, const okl_word *items, int64_t number)
        : routine(owner), words(items + number * (1 + owner.buffer_count + owner.scalar_count)) {
        width = words->layout[0], rank = words->layout[1], sizes = words->layout + 2, rows = 1;
        for (int64_t axis = 0; axis < rank; axis++) rows *= sizes[axis];
    }

    const int64_t *extents() const { return sizes + rank; }
    const okl_word *scalars() const { return words + 1 + routine.buffer_count; }
    const okl_view &view(int32_t n) const {
        return *(const okl_view *)(extents() + routine.extent_count + n * (OKL_VIEW_WORDS + rank));
    }
    const int64_t *strides(int32_t n) const { return (const int64_t *)&view(n) + OKL_VIEW_WORDS; }
    int64_t address(int32_t n) const {
        const int64_t buffer = words[1 + routine.operands[n].buffer].integer;
        return buffer ? buffer + view(n).offset : 0;
    }
    int32_t mode(int32_t n) const {
        if (!view(n).sum_count || !address(n)) return OKL_IN_PLACE;
        for (int64_t axis = 0; axis < rank; axis++)
            if (strides(n)[axis]) return OKL_EVERY_ROW;
        return OKL_EACH_WORKER;
    }
    int64_t term_row_bytes(int32_t n) const { return width * routine.operands[n].lanes * 4; }

    /* Where in the item's workspace operand n's terms begin. For n = operand_count, that is its size. */
    int64_t terms_offset(const okl_cut &cut, int32_t n) const {
        int64_t bytes = okl_aligned(routine.total_count * cut.row_workers * cut.column_workers * 8);
        while (n--)
            if (const int32_t how = mode(n))
                bytes += okl_aligned((how == OKL_EVERY_ROW ? rows : cut.row_workers) * term_row_bytes(n));
        return bytes;
    }
    int64_t workspace_bytes(const okl_cut &cut) const { return terms_offset(cut, routine.operand_count); }
    int64_t form_words() const { return OKL_SIZES + rank + routine.operand_count * (OKL_STRIDES + rank); }

    void write_form(const okl_cut &cut, int64_t *form) const {
        form[OKL_RANK] = rank, form[OKL_ROWS] = rows, form[OKL_ROW_WORKERS] = cut.row_workers;
        form[OKL_STEP_ROWS] = cut.step_rows, form[OKL_STEP_COLUMNS] = cut.step_columns;
        for (int64_t axis = 0; axis < rank; axis++) form[OKL_SIZES + axis] = sizes[axis];
        int64_t *to = form + OKL_SIZES + rank;
        const int32_t operands = routine.operand_count;
        for (int32_t n = 0; n < operands; n++, to++) {
            const int32_t how = mode(n);
            to[OKL_COLUMN_STRIDE * operands] = how ? 4 * routine.operands[n].lanes : view(n).column_stride;
            to[OKL_LANE_STRIDE_AND_MODE * operands] = (how ? 4 : view(n).lane_stride) * 64 + routine.operands[n].dtype * 4 + how;
            int64_t dense = term_row_bytes(n);
            for (int64_t axis = rank; axis--; dense *= sizes[axis])
                to[(OKL_STRIDES + axis) * operands] = how == OKL_EVERY_ROW ? dense : strides(n)[axis];
        }
    }

    /* The launch that adds up operand n's terms. */
    void write_sum(const okl_cut &cut, int32_t n, int64_t workspace, okl_launch &sum) const {
        const okl_view &own = view(n);
        const okl_operand &operand = routine.operands[n];
        int64_t *words = sum.words, *axis_words = words + OKL_SUM_AXES;
        words[OKL_SUM_FROM] = workspace + terms_offset(cut, n), words[OKL_SUM_TO] = address(n);
        words[OKL_SUM_DTYPE] = operand.dtype, words[OKL_SUM_WIDTH] = width * operand.lanes;
        words[OKL_SUM_COLUMNS] = width > 1 && !own.column_stride;
        for (int32_t summed = 0; summed < 2; summed++) {
            int64_t count = 1, axes = 0, dense = term_row_bytes(n);
            for (int64_t axis = rank; axis--; dense *= sizes[axis]) {
                const int64_t elements = strides(n)[axis] / 4;
                if ((elements == 0) != summed) continue;
                const int64_t size = mode(n) == OKL_EVERY_ROW ? sizes[axis] : axis == rank - 1 ? cut.row_workers : 1;
                axis_words[OKL_AXIS_SIZE] = size, axis_words[OKL_AXIS_FROM_STRIDE] = dense;
                axis_words[OKL_AXIS_TO_STRIDE] = elements / own.sum_run * own.sum_pitch + elements % own.sum_run * operand.size;
                axis_words += OKL_AXIS_WORDS, count *= size, axes++;
            }
            words[summed ? OKL_SUM_TERMS : OKL_SUM_ROWS] = count;
            words[summed ? OKL_SUM_SUMMED_AXES : OKL_SUM_KEPT_AXES] = axes;
        }
    }
};

/* Fills launches of one kernel with items. */
class okl_packer {
  public:
    okl_packer(okl_context *context, const okl_routine &routine, const okl_kernel &kernel, int32_t kind)
        : context_(context), routine_(routine), kernel_(kernel), kind_(kind) {
        begin();
    }

    void add(const okl_item &item, const okl_cut &cut, int64_t workspace) {
        int64_t form[OKL_LAUNCH_WORDS], values[OKL_LAUNCH_WORDS];
        const int64_t form_words = item.form_words(), value_words = kernel_.value_words;
        const int64_t workers = cut.row_workers * cut.column_workers, jobs = kernel_.runs_once ? 1 : workers;
        item.write_form(cut, form);
        for (int64_t n = 0; n < value_words; n++) values[n] = 0;
        kernel_.values(item.scalars(), item.extents(), values);
        int64_t *const words = launch_.words;
        const int64_t needed = !holds(form_, form, form_words) * form_words + !holds(values_, values, value_words) * value_words;
        if (front_ + words[OKL_RECORD_WORDS] + needed > back_ || words[OKL_JOBS] + jobs > INT32_MAX) flush();
        if (!holds(form_, form, form_words)) form_ = put(form, form_words);
        if (!holds(values_, values, value_words)) values_ = put(values, value_words);

        int64_t *const record = words + front_;
        record[OKL_FIRST_JOB] = words[OKL_JOBS] | workers << 32;
        record[OKL_WIDTH] = item.width, record[OKL_PARTIALS] = workspace, record[OKL_PLACES] = form_ | values_ << 32;
        for (int32_t n = 0; n < routine_.operand_count; n++)
            record[OKL_ADDRESSES + n] = item.mode(n) ? workspace + item.terms_offset(cut, n) : item.address(n);
        front_ += words[OKL_RECORD_WORDS], words[OKL_ITEMS]++, words[OKL_JOBS] += jobs;
    }

    /* Returns the first launch error, if there has been one. */
    const char *flush() {
        if (launch_.words[OKL_ITEMS] && !error_) {
            kernel_.start(context_, kind_, launch_);
            error_ = routine_.launch_error(context_);
        }
        begin();
        return error_;
    }

  private:
    void begin() {
        launch_.words[OKL_ITEMS] = launch_.words[OKL_JOBS] = form_ = values_ = 0;
        launch_.words[OKL_RECORD_WORDS] = OKL_ADDRESSES + routine_.operand_count;
        front_ = OKL_RECORDS, back_ = OKL_LAUNCH_WORDS;
    }

    bool holds(int64_t place, const int64_t *block, int64_t count) const {
        if (!place || place + count > OKL_LAUNCH_WORDS) return false;
        while (count && launch_.words[place + count - 1] == block[count - 1]) count--;
        return !count;
    }

    int64_t put(const int64_t *block, int64_t count) {
        while (count--) launch_.words[--back_] = block[count];
        return back_;
    }

    okl_context *context_;
    const okl_routine &routine_;
    const okl_kernel &kernel_;
    int32_t kind_;
    const char *error_ = 0;
    int64_t front_, back_, form_, values_;
    okl_launch launch_ = {};
};

static inline int32_t okl_report(okl_context *context, int32_t status, const char *message) {
    int64_t n = 0;
    for (; message[n] && n + 1 < context->error_size; n++) context->error[n] = message[n];
    if (context->error_size) context->error[n] = 0;
    return status;
}

static inline const char *okl_refusal(const okl_routine &routine, const okl_word *items, int64_t number) {
    const int64_t *layout = items[number * (1 + routine.buffer_count + routine.scalar_count)].layout;
    if (!layout || layout[0] < 1 || layout[1] < 1) return "an item has no valid layout";
    const okl_item item(routine, items, number);
    int64_t value_words = 0;
    for (int32_t n = 0; n < routine.kernel_count; n++) value_words = okl_greater(value_words, routine.kernels[n].value_words);
    const int64_t words = OKL_RECORDS + OKL_ADDRESSES + routine.operand_count + item.form_words() + value_words;
    if (okl_greater(words, OKL_SUM_AXES + item.rank * OKL_AXIS_WORDS) > OKL_LAUNCH_WORDS)
        return "its tensors have too many axes that cannot be merged. Pass contiguous tensors of one shape, "
               "or split the op if it computes hundreds of scalars";
    for (int32_t n = 0; n < routine.operand_count; n++)
        if (item.address(n) % routine.operands[n].size) return "a tensor's address is not a multiple of its element size";
    return 0;
}

/* One copy serves all the routines of a file. One for each would take a second to compile. */
__attribute__((noinline, unused)) static int32_t okl_run(const okl_routine &routine, okl_context *context, int64_t count, const okl_word *items) {
    if (context->size < (int64_t)sizeof *context) return OKL_BAD_CALL;
    if (context->threads < 1) return okl_report(context, OKL_BAD_CALL, "the context's threads must count the device's cores");
    int64_t needed = 0;
    uint64_t kinds = 0;
    for (int64_t number = 0; number < count; number++) {
        if (const char *refusal = okl_refusal(routine, items, number)) return okl_report(context, OKL_BAD_CALL, refusal);
        const okl_item item(routine, items, number);
        const okl_cut cut = routine.cut(context, item);
        needed += item.workspace_bytes(cut);
        kinds |= (uint64_t)1 << cut.kind;
    }
    context->workspace_needed = needed ? needed + okl_aligned(1) : 0;
    if (context->workspace_needed > context->workspace_size) return OKL_NEEDS_WORKSPACE;
    const int64_t workspace = okl_aligned((int64_t)(intptr_t)context->workspace);

    for (const okl_kernel *kernel = routine.kernels; kernel < routine.kernels + routine.kernel_count; kernel++)
        for (int32_t kind = 0; kind < 64 && kinds >> kind; kind++) {
            if (!(kinds >> kind & 1)) continue;
            okl_packer packer(context, routine, *kernel, kind);
            for (int64_t number = 0, used = 0; number < count; number++) {
                const okl_item item(routine, items, number);
                const okl_cut cut = routine.cut(context, item);
                if (cut.kind == kind) packer.add(item, cut, workspace + used);
                used += item.workspace_bytes(cut);
            }
            if (const char *error = packer.flush()) return okl_report(context, OKL_DEVICE_ERROR, error);
        }

    for (int64_t number = 0, used = 0; needed && routine.start_sum && number < count; number++) {
        const okl_item item(routine, items, number);
        const okl_cut cut = routine.cut(context, item);
        for (int32_t n = 0; n < routine.operand_count; n++) {
            if (!item.mode(n)) continue;
            okl_launch sum = {};
            item.write_sum(cut, n, workspace + used, sum);
            routine.start_sum(context, sum);
            if (const char *error = routine.launch_error(context)) return okl_report(context, OKL_DEVICE_ERROR, error);
        }
        used += item.workspace_bytes(cut);
    }
    return OKL_OK;
}

/* For a kernel's `values`: arithmetic among scalars, in double or int64, and storing what comes of it. */
template <class T> static inline T okl_host_maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> static inline T okl_host_minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T> static inline T okl_host_abs(T x) { return x <= 0 ? 0 - x : x; }

template <class T> static inline void okl_set_value(int64_t *words, int32_t slot, T value) {
    __builtin_memcpy((char *)words + 4 * slot, &value, sizeof value);
}

#define OKL_INFINITY __builtin_inff()
#define OKL_NAN __builtin_nanf("")

#endif
