/* The part of the ACL runtime that launchers use. All of it is inline, so a real CANN in the process is untouched. */
#ifndef OKL_EMULATOR_ACL_H
#define OKL_EMULATOR_ACL_H

#include "emulator.h"

typedef void *aclrtStream;
typedef int aclError;
typedef enum { ACL_RT_THREAD_LEVEL = 0 } aclrtLastErrLevel;

static const aclError ACL_SUCCESS = 0;
static const aclError ACL_ERROR_RT_VECTOR_CORE_EXCEPTION = 507035;

/* An error stays until okl_emulator_take_violation collects it. */
static inline aclError aclrtGetLastError(aclrtLastErrLevel) {
    return okl_emulator_has_violation() ? ACL_ERROR_RT_VECTOR_CORE_EXCEPTION : ACL_SUCCESS;
}

static inline aclError aclrtSynchronizeStream(aclrtStream) { return aclrtGetLastError(ACL_RT_THREAD_LEVEL); }

static inline const char *aclGetRecentErrMsg() {
    return okl_emulator_has_violation() ? okl_emulator::pending_violation() : nullptr;
}

#endif
