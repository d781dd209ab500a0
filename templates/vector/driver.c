/* Cuts a call into blocks of dense rows, shares them among threads, and combines their sums.
 *
 * An item is cut into tasks, and neighbouring tasks form a group. One thread runs a whole group, and
 * a group has its own partial sums, which are combined in order. The cuts depend on the layout alone,
 * so no result depends on the number of threads. */
#include "driver.h"
#include "storage.h"

#define TASK_ELEMENTS 16384
#define TASK_ROWS 1024
#define TRANSPOSED_TILE 256  /* columns of a task, when an operand's rows lie closer than its columns */
#define THREADED_ELEMENTS 32768
#define SUM_GROUPS 64        /* at most, unless their partial sums are small: */
#define SMALL_SUMS 262144    /* elements in all groups together */

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define PIECES(whole, piece) (((whole) + (piece) - 1) / (piece))
#define ALIGNED(bytes) (((bytes) + 63) & -64)

typedef struct {
    int64_t rows, task_rows, tile, tiles, tasks, group_tasks, groups;
    int64_t group_bytes; /* a group's partial totals, then its partial sums */
    int64_t first_group;
    int64_t memory; /* where the item's totals, then its groups, lie in the workspace */
} item_plan;

typedef struct {
    const okl_routine *routine;
    const okl_kernel *kernel;
    const okl_word *items;
    item_plan *plans;
    char *workspace, *scratch;
    int64_t count, item_words, groups, threads, scratch_bytes, totals_bytes;
    int64_t next_group, next_scratch;
    int32_t failure;
} job;

static const okl_view *view_of(const okl_routine *routine, const int64_t *layout, int operand) {
    int64_t rank = layout[1], words = OKL_VIEW_WORDS + rank;
    return (const okl_view *)(layout + 2 + rank + routine->extent_count + operand * words);
}

static int64_t element_size(const okl_operand *operand, const okl_view *view) {
    return view->sum_count ? 4 : operand->size;
}

/* Whether the operand's rows have to be copied to make them dense. */
static int is_staged(const okl_operand *operand, const okl_view *view, int64_t width) {
    int64_t size = element_size(operand, view);
    if (operand->lanes > 1 && view->lane_stride != size) return 1;
    return operand->per_element && width > 1 && view->column_stride != size * operand->lanes;
}

static int64_t staged_bytes(const okl_operand *operand, const okl_view *view, const item_plan *plan) {
    return ALIGNED(plan->task_rows * plan->tile * operand->lanes * element_size(operand, view));
}

/* Returns the scratch memory that a thread needs for the item. */
static int64_t plan_item(const job *j, const int64_t *layout, item_plan *plan) {
    const okl_routine *routine = j->routine;
    int64_t width = layout[0], rank = layout[1], sums = 0, tile = TASK_ELEMENTS;
    plan->rows = 1;
    for (int axis = 0; axis < rank; axis++) plan->rows *= layout[2 + axis];
    plan->group_bytes = j->totals_bytes;
    for (int n = 0; n < routine->operand_count; n++) {
        const okl_view *view = view_of(routine, layout, n);
        sums += view->sum_count;
        plan->group_bytes += ALIGNED(view->sum_count * 4);
        if (view->strides[rank - 1] > 0 && view->strides[rank - 1] < view->column_stride) tile = TRANSPOSED_TILE;
    }
    plan->tile = routine->whole_rows ? width : LESSER(width, tile);
    plan->tiles = PIECES(width, plan->tile);
    plan->task_rows = LESSER(LESSER(plan->rows, TASK_ROWS), GREATER(1, TASK_ELEMENTS / plan->tile));
    plan->tasks = PIECES(plan->rows, plan->task_rows) * plan->tiles;
    plan->group_tasks = 1;
    if (sums) { /* partial sums stay a small fraction of the data */
        int64_t most = LESSER(plan->rows * width / (32 * sums), GREATER(SUM_GROUPS, SMALL_SUMS / sums));
        plan->group_tasks = PIECES(plan->tasks, GREATER(1, most));
    }
    plan->groups = PIECES(plan->tasks, plan->group_tasks);

    int64_t scratch = 0;
    for (int n = 0; n < routine->kernel_count; n++)
        scratch = GREATER(scratch, routine->kernels[n].kept * ALIGNED(width * 4));
    for (int n = 0; n < routine->operand_count; n++) {
        const okl_view *view = view_of(routine, layout, n);
        if (is_staged(&routine->operands[n], view, width)) scratch += staged_bytes(&routine->operands[n], view, plan);
    }
    return scratch;
}

static void copy_strided(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, int64_t size) {
#define COPY_ALL(bytes) for (; count--; to += to_step, from += from_step) __builtin_memcpy(to, from, bytes)
    if (size == 4) COPY_ALL(4);
    else if (size == 2) COPY_ALL(2);
    else if (size == 8) COPY_ALL(8);
    else COPY_ALL(1);
}

static void add_strided(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count) {
    double sum = 0;
    for (; count--; to += to_step, from += from_step) {
        if (to_step) *(float *)to += *(const float *)from;
        else sum += *(const float *)from;
    }
    if (!to_step) *(float *)to += (float)sum;
}

enum { GATHER, SCATTER, SCATTER_ADD };

/* Moves a block between an operand's own memory and its dense copy. */
static void transfer(int direction, const okl_operand *operand, const okl_view *view, const okl_rows *own,
                     const okl_rows *dense, const okl_block *block) {
    int64_t size = element_size(operand, view), step = size * operand->lanes;
    int64_t rows = dense->pitch ? block->rows : 1;
    if (direction == GATHER && !view->column_stride && operand->lanes == 1) {
        for (int64_t row = 0; row < rows; row++) { /* one value fills the row, by doubling */
            char *to = dense->first_row + row * dense->pitch;
            int64_t done = LESSER(block->width, 16);
            copy_strided(to, size, own->first_row + row * own->pitch, 0, done, size);
            for (; done < block->width; done *= 2)
                __builtin_memcpy(to + done * size, to, LESSER(done, block->width - done) * size);
        }
        return;
    }
    /* The inner loop follows whichever of the operand's axes is closer in memory. */
    int down = rows >= 8 && own->pitch > 0 && own->pitch < view->column_stride;
    int64_t lines = down ? block->width : rows, length = down ? rows : block->width;
    int64_t own_step = down ? own->pitch : view->column_stride, dense_step = down ? dense->pitch : step;
    for (int64_t line = 0; line < lines; line++)
        for (int lane = 0; lane < operand->lanes; lane++) {
            char *in_own = own->first_row + line * (down ? view->column_stride : own->pitch) + lane * view->lane_stride;
            char *in_dense = dense->first_row + line * (down ? step : dense->pitch) + lane * size;
            if (direction == GATHER) copy_strided(in_dense, dense_step, in_own, own_step, length, size);
            else if (direction == SCATTER) copy_strided(in_own, own_step, in_dense, dense_step, length, size);
            else add_strided(in_own, own_step, in_dense, dense_step, length);
        }
}

/* Runs the kernel on a block whose rows lie along the last leading axis, starting at `row`. */
static void run_block(job *j, const okl_word *item, const item_plan *plan, okl_block *block, int64_t row, char *scratch) {
    const okl_routine *routine = j->routine;
    const int64_t *layout = item->layout;
    int64_t rank = layout[1], index[rank];
    block->first_row = row;
    for (int64_t axis = rank - 1; axis > 0; row /= layout[2 + axis--]) index[axis] = row % layout[2 + axis];
    index[0] = row;

    okl_rows own[routine->operand_count], given[routine->operand_count];
    char *sums = (char *)block->partials + j->totals_bytes;
    int scatters = 0;
    block->operands = given;
    block->kept = scratch;
    scratch += j->kernel->kept * block->kept_pitch;
    for (int n = 0; n < routine->operand_count; n++) {
        const okl_operand *operand = &routine->operands[n];
        const okl_view *view = view_of(routine, layout, n);
        char *address = item[1 + operand->buffer].address, *start = sums;
        int uses = address ? j->kernel->uses[n] : 0;
        sums += ALIGNED(view->sum_count * 4);
        given[n] = own[n] = (okl_rows){0, 0, OKL_SKIP};
        if (!uses) continue;
        if (!view->sum_count) start = address + view->offset;
        start += block->first_column * view->column_stride;
        for (int axis = 0; axis < rank; axis++) start += index[axis] * view->strides[axis];
        given[n] = own[n] = (okl_rows){start, view->strides[rank - 1], view->sum_count ? OKL_ADD : OKL_STORE};
        if (!is_staged(operand, view, layout[0])) continue;
        given[n].first_row = scratch;
        if (own[n].pitch || uses & OKL_WRITES) given[n].pitch = block->width * operand->lanes * element_size(operand, view);
        scratch += staged_bytes(operand, view, plan);
        scatters |= uses & OKL_WRITES;
        if (view->sum_count) __builtin_memset(given[n].first_row, 0, block->rows * given[n].pitch);
        else if (uses & OKL_READS) transfer(GATHER, operand, view, &own[n], &given[n], block);
    }
    int32_t failure = j->kernel->run(block);
    if (failure) __atomic_store_n(&j->failure, failure, __ATOMIC_RELAXED);
    for (int n = 0; scatters && n < routine->operand_count; n++)
        if (j->kernel->uses[n] & OKL_WRITES && given[n].first_row != own[n].first_row)
            transfer(own[n].mode == OKL_ADD ? SCATTER_ADD : SCATTER, &routine->operands[n], view_of(routine, layout, n),
                     &own[n], &given[n], block);
}

static char *group_memory(const job *j, const item_plan *plan, int64_t group) {
    return j->workspace + plan->memory + j->totals_bytes + group * plan->group_bytes;
}

static okl_block first_block(const job *j, const okl_word *item, const item_plan *plan, int64_t group) {
    return (okl_block){
        .rows = 1,
        .width = 1,
        .layout = item->layout,
        .strides = view_of(j->routine, item->layout, 0)->strides,
        .scalars = item + 1 + j->routine->buffer_count,
        .extents = item->layout + 2 + item->layout[1],
        .totals = (okl_word *)(j->workspace + plan->memory),
        .partials = (okl_word *)group_memory(j, plan, group),
        .kept_pitch = ALIGNED(item->layout[0] * 4),
    };
}

static void run_group(job *j, int64_t number, int64_t group, char *scratch) {
    const okl_word *item = j->items + number * j->item_words;
    const item_plan *plan = &j->plans[number];
    int64_t width = item->layout[0], run = item->layout[1 + item->layout[1]];
    okl_block block = first_block(j, item, plan, group);
    if (plan->group_bytes) __builtin_memset(block.partials, 0, plan->group_bytes);
    for (int n = 0; n < j->routine->total_count; n++) block.partials[n] = j->routine->totals[n].identity;
    int64_t task = group * plan->group_tasks, last_task = LESSER(task + plan->group_tasks, plan->tasks);
    for (; task < last_task; task++) {
        int64_t row = task / plan->tiles * plan->task_rows, end = LESSER(row + plan->task_rows, plan->rows);
        block.first_column = task % plan->tiles * plan->tile;
        block.width = LESSER(plan->tile, width - block.first_column);
        for (; row < end; row += block.rows) {
            block.rows = LESSER(end - row, run - row % run);
            run_block(j, item, plan, &block, row, scratch);
        }
    }
}

/* Takes long runs of groups first, which stream well, and short ones last, which balance well. */
static void work(void *shared) {
    job *j = shared;
    char *scratch = 0;
    int64_t number = 0, group = __atomic_load_n(&j->next_group, __ATOMIC_RELAXED);
    while (group < j->groups) {
        int64_t end = group + GREATER(1, (j->groups - group) / (2 * j->threads));
        if (!__atomic_compare_exchange_n(&j->next_group, &group, end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        if (!scratch) scratch = j->scratch + __atomic_fetch_add(&j->next_scratch, j->scratch_bytes, __ATOMIC_RELAXED);
        for (; group < end; group++) {
            while (group >= j->plans[number].first_group + j->plans[number].groups) number++;
            run_group(j, number, group - j->plans[number].first_group, scratch);
        }
    }
}

static void store_sums(const item_plan *plan, const okl_operand *operand, const okl_view *view,
                       char *sums, char *to) {
    for (int64_t group = 1; group < plan->groups; group++) {
        const okl_f32 *partial = (const okl_f32 *)(sums + group * plan->group_bytes);
        for (int64_t n = 0; n * OKL_LANES < view->sum_count; n++) ((okl_f32 *)sums)[n] += partial[n];
    }
    for (int64_t first = 0; first < view->sum_count; first += view->sum_run, to += view->sum_pitch)
        for (int64_t n = 0; n < view->sum_run; n += OKL_LANES) {
            int64_t left = view->sum_run - n;
            okl_f32 x = okl_load_few(float32, sums + (first + n) * 4, left);
            if (operand->format == OKL_FLOAT32) okl_store_few(float32, to + n * 4, x, left);
            else if (operand->format == OKL_FLOAT16) okl_store_few(float16, to + n * 2, x, left);
            else okl_store_few(bfloat16, to + n * 2, x, left);
        }
}

static void combine_groups(const job *j, const okl_word *item, const item_plan *plan) {
    const okl_routine *routine = j->routine;
    for (int n = 0; n < routine->total_count; n++) {
        okl_total total = routine->totals[n];
        if (&routine->kernels[total.kernel] != j->kernel) continue;
        okl_word all = ((okl_word *)group_memory(j, plan, 0))[n];
        for (int64_t group = 1; group < plan->groups; group++) total.fold(&all, ((okl_word *)group_memory(j, plan, group))[n]);
        ((okl_word *)(j->workspace + plan->memory))[n] = all;
    }
    char *sums = group_memory(j, plan, 0) + j->totals_bytes;
    for (int n = 0; n < routine->operand_count; n++) {
        const okl_view *view = view_of(routine, item->layout, n);
        char *address = item[1 + routine->operands[n].buffer].address;
        if (view->sum_count && address && j->kernel->uses[n])
            store_sums(plan, &routine->operands[n], view, sums, address + view->offset);
        sums += ALIGNED(view->sum_count * 4);
    }
}

static int32_t report(okl_context *context, int32_t status, const char *message) {
    int64_t n = 0;
    for (; message[n] && n + 1 < context->error_size; n++) context->error[n] = message[n];
    if (context->error_size) context->error[n] = 0;
    return status;
}

int32_t okl_run(const okl_routine *routine, okl_context *context, int64_t count, const okl_word *items) {
    if (context->size < (int64_t)sizeof *context) return OKL_BAD_CALL;
    job j = {.routine = routine, .items = items, .count = count};
    j.item_words = 1 + routine->buffer_count + routine->scalar_count;
    j.totals_bytes = ALIGNED(routine->total_count * 8);
    j.workspace = (char *)ALIGNED((intptr_t)context->workspace);
    j.plans = (item_plan *)j.workspace;

    int64_t used = ALIGNED(count * (int64_t)sizeof(item_plan)), elements = 0;
    int has_room = used + 64 <= context->workspace_size;
    const int64_t *planned = 0;
    item_plan plan = {0};
    for (int64_t n = 0; n < count; n++) {
        const int64_t *layout = items[n * j.item_words].layout;
        if (!layout || layout[0] < 1 || layout[1] < 1) return report(context, OKL_BAD_CALL, "an item has no valid layout");
        if (layout != planned) {
            int64_t scratch = plan_item(&j, planned = layout, &plan);
            j.scratch_bytes = GREATER(j.scratch_bytes, scratch);
        }
        plan.first_group = j.groups;
        plan.memory = used;
        if (has_room) j.plans[n] = plan;
        j.groups += plan.groups;
        used += j.totals_bytes + plan.groups * plan.group_bytes;
        elements += plan.rows * layout[0];
    }
    int threaded = context->parallel && context->threads > 1 && j.groups > 1 && elements >= THREADED_ELEMENTS;
    j.threads = threaded ? LESSER(context->threads, j.groups) : 1;
    context->workspace_needed = 64 + used + j.threads * j.scratch_bytes;
    if (context->workspace_needed > context->workspace_size) return OKL_NEEDS_WORKSPACE;
    j.scratch = j.workspace + used;

    for (j.kernel = routine->kernels; j.kernel < routine->kernels + routine->kernel_count; j.kernel++) {
        j.next_group = j.next_scratch = 0;
        if (!j.kernel->runs_once) {
            /* Always the whole team: OpenMP ends and restarts threads when a team's size changes. */
            if (threaded) context->parallel(work, &j, (unsigned)context->threads, 0);
            else work(&j);
        }
        for (int64_t n = 0; n < count; n++) {
            const okl_word *item = items + n * j.item_words;
            if (j.kernel->runs_once) {
                okl_block block = first_block(&j, item, &j.plans[n], 0);
                run_block(&j, item, &j.plans[n], &block, 0, j.scratch);
            } else if (j.plans[n].group_bytes) {
                combine_groups(&j, item, &j.plans[n]);
            }
        }
        if (j.failure) return report(context, OKL_BAD_DATA, routine->messages[j.failure - 1]);
    }
    return OKL_OK;
}
