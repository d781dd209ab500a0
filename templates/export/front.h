/* What the generated tables tell the front end about an op, and what the front end's files share. */
#ifndef OKL_FRONT_H
#define OKL_FRONT_H

#include "abi.h"
#include "opkiln.h"

#define OKL_MOST_TENSORS 64 /* that one op reads: each has a bit in an okl_shape */

enum { OKL_TENSOR, OKL_SCALAR, OKL_OPTION };
enum { OKL_FLOAT, OKL_INT, OKL_TRUTH };

typedef struct {
    int64_t value;
    const char *text; /* as Python writes it */
} okl_choice;

typedef struct {
    const char *name;
    int32_t role, kind, optional, choice_count;
    const okl_choice *choices;
} okl_parameter;

typedef struct {
    const opkiln_tensor *tensor;
    okl_word word; /* of a scalar or an option */
    int32_t absent; /* for an optional scalar */
} okl_argument;

/* Named by the inputs that broadcast into it: the leading axes come from `rows`, and the last from `columns`. */
typedef struct {
    uint64_t rows, columns;
} okl_shape;

/* How a tensor's memory maps to the op's values. Its last axis is cut into `parts` blocks, or into pairs. */
typedef struct {
    const char *name;
    okl_shape shape;
    int32_t parts, paired, per_row, written;
    opkiln_dtype dtype;
} okl_buffer;

enum { OKL_WIDTH, OKL_COUNT, OKL_GIVEN };

typedef struct {
    int32_t measure;
    okl_shape shape;
} okl_extent;

typedef struct {
    /* For each parameter: a tensor's dtype, 1 for a scalar, or 1 + the number of an option's choice. 0: absent. */
    const int32_t *key;
    const okl_buffer *buffers; /* the inputs, the results, and what only a backward pass would want */
    const okl_extent *extents;
    int32_t input_count, result_count, buffer_count, extent_count;
    int32_t guide; /* the buffer whose order in memory the axes are visited in */
    int32_t has_rows, has_columns;
    okl_function *const *functions; /* one for each tier */
} okl_variant;

typedef struct {
    const char *name;
    const okl_parameter *parameters;
    const okl_variant *variants;
    int32_t parameter_count, variant_count;
} okl_op;

typedef struct {
    int32_t rank;
    int64_t of[OPKILN_MAX_RANK + 1]; /* a per-row tensor gains an axis */
} okl_sizes;

typedef struct {
    opkiln_context *context;
    const okl_op *op;
    const okl_variant *variant;
    const opkiln_tensor *inputs[OKL_MOST_TENSORS];
    okl_sizes domain; /* the broadcast of all inputs */
} okl_call;

/* front.c */
opkiln_status okl_front_describe(const okl_op *op, opkiln_context *context, const okl_argument *arguments,
                                 opkiln_tensor *const *results);
opkiln_status okl_front_run(const okl_op *op, opkiln_context *context, const okl_argument *arguments,
                            const opkiln_tensor *const *results);
void okl_say(okl_call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
void okl_say_sizes(okl_call *call, int32_t rank, const int64_t *sizes);
#define OKL_REFUSE(call, ...) (okl_say(call, __VA_ARGS__), OPKILN_BAD_ARGUMENT)

/* shapes.c */
opkiln_status okl_broadcast_inputs(okl_call *call);
okl_sizes okl_sizes_of(const okl_call *call, okl_shape shape);
opkiln_tensor okl_made_tensor(const okl_call *call, const okl_buffer *buffer);
int64_t okl_count(int32_t rank, const int64_t *sizes);

/* layout.c */
int64_t okl_layout_words(const okl_variant *variant);
void okl_write_layout(const okl_call *call, const opkiln_tensor *const *tensors, int64_t *words);

/* overlap.c */
int okl_overlaps_itself(const opkiln_tensor *tensor);
int okl_may_overlap(const opkiln_tensor *first, const opkiln_tensor *second);

/* cpu.c or device.c */
opkiln_status okl_check_context(okl_call *call);
int32_t okl_launch_item(okl_call *call, okl_context *inner, const okl_word *item);
const char *okl_default_target(void);
enum { OKL_NO_MEMORY = -1 }; /* from okl_launch_item, beside the statuses of abi.h */

#endif
