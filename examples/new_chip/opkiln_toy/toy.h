/* The tile family's calls for the toy chip: its copies and its one vector instruction. The rest are plain loops. */
#include "toy_sdk.h"

#define OKL_DEVICE inline
#define OKL_KERNEL static
#define OKL_START(kernel, cores, context, launch) toy_launch(kernel, (int)(cores), (context)->stream, launch)

#include "plain.h"

static inline const char *okl_launch_error(okl_context *) { return toy_last_error(); }

class okl_chip : public okl_plain_chip<okl_chip> {
  public:
    okl_chip(int32_t load_bytes, int32_t store_bytes, int32_t work_bytes)
        : okl_plain_chip(scratchpad_, load_bytes, store_bytes, work_bytes) {}

    int32_t core() const { return toy_core(); }
    int32_t cores() const { return toy_cores(); }

    void copy_in(okl_tile to, int64_t from, int32_t bytes) { toy_read(to, (const void *)from, bytes); }
    void copy_out(int64_t to, okl_tile from, int32_t bytes) { toy_write((void *)to, from, bytes); }

    void div(okl_tile to, okl_tile a, okl_tile b, int32_t n) { toy_divide((float *)to, (float *)a, (float *)b, n); }

  private:
    alignas(64) static inline TOY_LOCAL char scratchpad_[TOY_SCRATCHPAD_BYTES];
};
