/* Checks a call, finds its variant, and hands it to the kernel. It keeps nothing between calls. */
#include "front.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

/* Sizes and reaches stay below this, so that no later sum or product of them overflows. */
#define LARGEST ((int64_t)1 << 48)

static const char *const dtype_names[] = {"",      "float32", "float16", "bfloat16", "int8",
                                          "uint8", "int16",   "int32",   "int64",    "bool"};

void okl_say(okl_call *call, const char *format, ...) {
    char *error = call->context->error;
    if (!*error) snprintf(error, sizeof call->context->error, "%s: ", call->op->name);
    size_t used = strlen(error);
    va_list values;
    va_start(values, format);
    vsnprintf(error + used, sizeof call->context->error - used, format, values);
    va_end(values);
}

void okl_say_sizes(okl_call *call, int32_t rank, const int64_t *sizes) {
    okl_say(call, "(");
    for (int32_t axis = 0; axis < rank; axis++) okl_say(call, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    okl_say(call, rank == 1 ? ",)" : ")");
}

static opkiln_status check_shape(okl_call *call, const char *name, const opkiln_tensor *tensor) {
    if (!tensor) return OKL_REFUSE(call, "'%s' is NULL.", name);
    if (!opkiln_element_size(tensor->dtype))
        return OKL_REFUSE(call, "'%s' has dtype %d, which is no opkiln_dtype.", name, (int)tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > OPKILN_MAX_RANK)
        return OKL_REFUSE(call, "'%s' has rank %d, but needs 0 to %d.", name, (int)tensor->rank, OPKILN_MAX_RANK);
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->sizes[axis] < 0 || tensor->sizes[axis] > LARGEST)
            return OKL_REFUSE(call, "'%s' has the impossible size %" PRId64 ".", name, tensor->sizes[axis]);
    return OPKILN_OK;
}

static opkiln_status check_memory(okl_call *call, const char *name, const opkiln_tensor *tensor) {
    if (!okl_count(tensor->rank, tensor->sizes)) return OPKILN_OK;
    if (!tensor->data && !call->context->dry_run) return OKL_REFUSE(call, "the data of '%s' is NULL.", name);
    if ((uintptr_t)tensor->data % opkiln_element_size(tensor->dtype))
        return OKL_REFUSE(call, "the data of '%s' is not aligned to its element size.", name);
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        int64_t stride = tensor->strides[axis], reach;
        if (__builtin_mul_overflow(tensor->sizes[axis] - 1, stride, &reach) || reach > LARGEST || reach < -LARGEST)
            return OKL_REFUSE(call, "'%s' has the impossible stride %" PRId64 ".", name, stride);
    }
    return OPKILN_OK;
}

static opkiln_status tensor_key(okl_call *call, const okl_parameter *parameter, const opkiln_tensor *tensor,
                                int32_t *key) {
    static const char *const words[] = {"a floating-point", "a signed integer or uint8", "a bool"};
    *key = 0;
    if (!tensor && parameter->optional) return OPKILN_OK;
    if (check_shape(call, parameter->name, tensor)) return OPKILN_BAD_ARGUMENT;
    *key = tensor->dtype;
    if (parameter->kind == (*key <= OPKILN_BFLOAT16 ? OKL_FLOAT : *key == OPKILN_BOOL ? OKL_TRUTH : OKL_INT))
        return OPKILN_OK;
    return OKL_REFUSE(call, "'%s' has dtype %s, but needs %s dtype.", parameter->name, dtype_names[*key],
                      words[parameter->kind]);
}

static opkiln_status option_key(okl_call *call, const okl_parameter *parameter, int64_t value, int32_t *key) {
    for (*key = 1; *key <= parameter->choice_count; ++*key)
        if (parameter->choices[*key - 1].value == value) return OPKILN_OK;
    okl_say(call, "'%s' is %" PRId64 ", but must stand for one of ", parameter->name, value);
    for (int32_t n = 0; n < parameter->choice_count; n++) okl_say(call, "%s%s", n ? ", " : "", parameter->choices[n].text);
    return OKL_REFUSE(call, ".");
}

static opkiln_status refuse_variant(okl_call *call, const int32_t *key) {
    const char *comma = "";
    okl_say(call, "these dtypes and options were not exported. Add: --variant \"%s:", call->op->name);
    for (int32_t n = 0; n < call->op->parameter_count; n++) {
        const okl_parameter *parameter = &call->op->parameters[n];
        if (!key[n] || (parameter->role == OKL_SCALAR && !parameter->optional)) continue;
        okl_say(call, "%s %s=%s", comma, parameter->name,
                parameter->role == OKL_TENSOR   ? dtype_names[key[n]]
                : parameter->role == OKL_OPTION ? parameter->choices[key[n] - 1].text
                                                : "given");
        comma = ",";
    }
    okl_say(call, "\"");
    return OPKILN_NO_VARIANT;
}

/* Everything that depends only on dtypes, shapes and options. */
static opkiln_status begin(okl_call *call, const okl_op *op, opkiln_context *context, const okl_argument *arguments) {
    if (!context || context->size < (int64_t)(offsetof(opkiln_context, error) + sizeof context->error))
        return OPKILN_BAD_ARGUMENT; /* there is nowhere to put a message */
    context->error[0] = 0;
    call->context = context;
    call->op = op;
    int32_t key[op->parameter_count], inputs = 0;
    for (int32_t n = 0; n < op->parameter_count; n++) {
        const okl_parameter *parameter = &op->parameters[n];
        key[n] = !arguments[n].absent;
        if (parameter->role == OKL_OPTION && option_key(call, parameter, arguments[n].word.integer, &key[n]))
            return OPKILN_BAD_ARGUMENT;
        if (parameter->role != OKL_TENSOR) continue;
        if (tensor_key(call, parameter, arguments[n].tensor, &key[n])) return OPKILN_BAD_ARGUMENT;
        if (key[n]) call->inputs[inputs++] = arguments[n].tensor;
    }
    for (call->variant = op->variants; memcmp(call->variant->key, key, sizeof key);)
        if (++call->variant == op->variants + op->variant_count) return refuse_variant(call, key);
    if (okl_broadcast_inputs(call)) return OPKILN_BAD_ARGUMENT;

    int64_t count = 1;
    for (int32_t axis = 0; axis < call->domain.rank; axis++)
        if (call->domain.of[axis] && (__builtin_mul_overflow(count, call->domain.of[axis], &count) || count > LARGEST))
            return OKL_REFUSE(call, "its tensors broadcast to more than 2^48 elements.");
    return OPKILN_OK;
}

opkiln_status okl_front_describe(const okl_op *op, opkiln_context *context, const okl_argument *arguments,
                                 opkiln_tensor *const *results) {
    okl_call call;
    opkiln_status status = begin(&call, op, context, arguments);
    if (status) return status;
    const okl_buffer *buffers = call.variant->buffers + call.variant->input_count;
    opkiln_tensor made[call.variant->result_count + 1];
    for (int32_t n = 0; n < call.variant->result_count; n++) {
        if (!results[n]) return OKL_REFUSE(&call, "'%s' is NULL.", buffers[n].name);
        made[n] = okl_made_tensor(&call, &buffers[n]);
    }
    for (int32_t n = 0; n < call.variant->result_count; n++) *results[n] = made[n];
    return OPKILN_OK;
}

static opkiln_status check_result(okl_call *call, const char *name, const opkiln_tensor *given,
                                  const opkiln_tensor *needed) {
    if (check_shape(call, name, given)) return OPKILN_BAD_ARGUMENT;
    if (given->dtype != needed->dtype)
        return OKL_REFUSE(call, "'%s' has dtype %s, but needs %s.", name, dtype_names[given->dtype],
                          dtype_names[needed->dtype]);
    if (given->rank == needed->rank && !memcmp(given->sizes, needed->sizes, given->rank * sizeof *given->sizes))
        return OPKILN_OK;
    okl_say(call, "'%s' has shape ", name);
    okl_say_sizes(call, given->rank, given->sizes);
    okl_say(call, ", but needs ");
    okl_say_sizes(call, needed->rank, needed->sizes);
    return OKL_REFUSE(call, ".");
}

static opkiln_status check_overlaps(okl_call *call, const opkiln_tensor *const *tensors, int32_t count) {
    const okl_buffer *buffers = call->variant->buffers;
    for (int32_t n = 0; n < count; n++) {
        if (!buffers[n].written) continue;
        if (okl_overlaps_itself(tensors[n]))
            return OKL_REFUSE(call, "'%s' is written, but its elements share memory. Check its strides.", buffers[n].name);
        for (int32_t other = 0; other < count && tensors[n]->data; other++)
            if ((other < n || !buffers[other].written) && tensors[other]->data && okl_may_overlap(tensors[n], tensors[other]))
                return OKL_REFUSE(call, "'%s' is written, but shares memory with '%s'. Give it memory of its own.",
                                  buffers[n].name, buffers[other].name);
    }
    return OPKILN_OK;
}

static opkiln_status launch(okl_call *call, const okl_argument *arguments, const opkiln_tensor *const *tensors) {
    const okl_variant *variant = call->variant;
    opkiln_context *context = call->context;
    int64_t layout[okl_layout_words(variant)];
    okl_word item[1 + variant->buffer_count + call->op->parameter_count], *word = item;
    okl_write_layout(call, tensors, layout);
    word++->layout = layout;
    for (int32_t n = 0; n < variant->buffer_count; n++) word++->address = tensors[n]->data;
    for (int32_t n = 0; n < call->op->parameter_count; n++)
        if (call->op->parameters[n].role == OKL_SCALAR && !arguments[n].absent) *word++ = arguments[n].word;

    char message[512] = "";
    okl_context inner = {.size = sizeof inner, .error = message, .error_size = sizeof message};
    inner.workspace = context->workspace;
    /* No need is below 0, so a dry run always stops there. */
    inner.workspace_size = context->dry_run ? -1 : context->workspace ? context->workspace_size : 0;
    int32_t status = okl_launch_item(call, &inner, item);
    context->workspace_needed = inner.workspace_needed;
    if (status == OKL_OK || (status == OKL_NEEDS_WORKSPACE && context->dry_run)) return OPKILN_OK;
    if (status == OKL_NEEDS_WORKSPACE) {
        okl_say(call, "it needs a workspace of %" PRId64 " bytes, but the context has %" PRId64 ".",
                inner.workspace_needed, inner.workspace_size);
        return OPKILN_NEEDS_WORKSPACE;
    }
    if (status == OKL_NO_MEMORY) {
        okl_say(call, "a workspace of %" PRId64 " bytes could not be allocated.", inner.workspace_needed);
        return OPKILN_NO_MEMORY;
    }
    okl_say(call, "%s", message);
    return status == OKL_BAD_DATA ? OPKILN_BAD_DATA : status == OKL_BAD_CALL ? OPKILN_BAD_ARGUMENT : OPKILN_DEVICE_ERROR;
}

opkiln_status okl_front_run(const okl_op *op, opkiln_context *context, const okl_argument *arguments,
                            const opkiln_tensor *const *results) {
    okl_call call;
    opkiln_status status = begin(&call, op, context, arguments);
    if (status || (status = okl_check_context(&call))) return status;
    if (context->workspace_size < 0) return OKL_REFUSE(&call, "the context's workspace_size is negative.");
    context->workspace_needed = 0;

    const okl_variant *variant = call.variant;
    const int32_t inputs = variant->input_count, given = inputs + variant->result_count;
    const opkiln_tensor *tensors[variant->buffer_count];
    opkiln_tensor made[variant->buffer_count - inputs + 1];
    for (int32_t n = 0; n < variant->buffer_count; n++) {
        const char *name = variant->buffers[n].name;
        if (n >= inputs) made[n - inputs] = okl_made_tensor(&call, &variant->buffers[n]);
        tensors[n] = n < inputs ? call.inputs[n] : n < given ? results[n - inputs] : &made[n - inputs];
        if (n >= inputs && n < given && check_result(&call, name, tensors[n], &made[n - inputs])) return OPKILN_BAD_ARGUMENT;
        if (n < given && check_memory(&call, name, tensors[n])) return OPKILN_BAD_ARGUMENT;
    }
    if (!okl_count(call.domain.rank, call.domain.of)) {
        for (int32_t n = inputs; n < given; n++)
            if (okl_count(tensors[n]->rank, tensors[n]->sizes))
                return OKL_REFUSE(&call, "its tensors are empty but '%s' is not, and no kernel does that.",
                                  variant->buffers[n].name);
        return OPKILN_OK;
    }
    if (variant->has_columns && call.domain.rank && call.domain.of[call.domain.rank - 1] > INT32_MAX)
        return OKL_REFUSE(&call, "it uses the column index, so rows must be shorter than 2^31.");
    return check_overlaps(&call, tensors, given) ? OPKILN_BAD_ARGUMENT : launch(&call, arguments, tensors);
}
