/* Runs kernels for tests/remote_kernels.py, which describes the messages. It can run under an emulator. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "abi.h"

#define GUARD 65536 /* a whole number of pages everywhere */

static void receive(void *to, int64_t size) {
    if (size && fread(to, size, 1, stdin) != 1) exit(0);
}

static int64_t number(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

static char *text(void) {
    int64_t size = number();
    char *value = calloc(size + 1, 1);
    receive(value, size);
    return value;
}

static int64_t padded(int64_t size) { return (size + GUARD - 1) / GUARD * GUARD; }

/* Memory that ends where a forbidden page begins, so that reading or writing past it is fatal. */
static char *fenced(int64_t size) {
    char *start = mmap(0, padded(size) + GUARD, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + padded(size), GUARD, PROT_NONE)) abort();
    return start + padded(size) - size;
}

static void release(char *memory, int64_t size) { munmap(memory + size - padded(size), padded(size) + GUARD); }

static void serve(void) {
    char *path = text(), *symbol = text();
    void *library = dlopen(path, RTLD_NOW);
    okl_function *function = library ? (okl_function *)dlsym(library, symbol) : 0;
    if (!function) fprintf(stderr, "%s\n", dlerror()), exit(1);
    free(path), free(symbol);

    int64_t region_count = number(), sizes[region_count];
    char *regions[region_count];
    for (int n = 0; n < region_count; n++) {
        sizes[n] = number();
        receive(regions[n] = fenced(sizes[n]), sizes[n]);
    }
    int64_t word_count = number();
    okl_word item[word_count];
    for (int n = 0; n < word_count; n++) {
        int64_t region = number();
        item[n].integer = number();
        if (region >= 0) item[n].address = regions[region] + item[n].integer;
    }

    char error[256] = {0};
    okl_context context = {.size = sizeof context, .threads = 1, .error = error, .error_size = sizeof error};
    int64_t status = function(&context, 1, item);
    if (status == OKL_NEEDS_WORKSPACE) {
        context.workspace = fenced(context.workspace_size = context.workspace_needed);
        status = function(&context, 1, item);
        release(context.workspace, context.workspace_size);
    }
    fwrite(&status, sizeof status, 1, stdout);
    fwrite(error, sizeof error, 1, stdout);
    for (int n = 0; n < region_count; n++) {
        fwrite(regions[n], 1, sizes[n], stdout);
        release(regions[n], sizes[n]);
    }
    fflush(stdout);
}

int main(void) {
    for (;;) serve();
}
