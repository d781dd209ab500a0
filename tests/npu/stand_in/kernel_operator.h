/* The emulator, without its OKL_LAUNCH: sources take the path that they would with CANN, and write <<<>>>. */
#pragma once
#include "emulator/kernel_operator.h"
#undef OKL_LAUNCH

#ifdef STAND_IN_OLDER
#undef __vector__
#endif

extern "C" bool stand_in_may_launch(void *stream);

/* The stand-in bisheng turns kernel<<<blocks, nullptr, stream>>> into this. */
#define STAND_IN_LAUNCH(kernel, blocks, unused, stream)                                                                \
    [&](auto... given) {                                                                                               \
        if (stand_in_may_launch(stream))                                                                               \
            okl_emulator::ascend::launch(blocks, stream, [](auto... each) { return kernel(each...); }, given...);      \
    }

#ifdef STAND_IN_MISCOMPILE
#define Sqrt Abs
#endif
