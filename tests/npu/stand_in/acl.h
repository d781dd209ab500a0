/* What a kernel's host code may call. Unlike the emulator's own, these have to be linked. */
#pragma once
#include <stdint.h>

typedef void *aclrtStream;
typedef int aclError;
typedef enum { ACL_RT_THREAD_LEVEL = 0 } aclrtLastErrLevel;
static const aclError ACL_SUCCESS = 0;

extern "C" {
aclError aclrtGetLastError(aclrtLastErrLevel level);
aclError aclrtSynchronizeStream(aclrtStream stream);
const char *aclGetRecentErrMsg();
}
