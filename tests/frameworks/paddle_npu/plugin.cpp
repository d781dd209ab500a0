/* A Paddle custom device named "npu", over the stand-in CANN. It has no operators: Paddle runs those on the CPU. */
#include <cstdint>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

extern "C" {
int aclrtSetDevice(int32_t index);
int aclrtGetDevice(int32_t *index);
int aclrtGetDeviceCount(uint32_t *count);
int aclrtCreateStream(C_Stream *stream);
int aclrtMalloc(void **address, size_t size, int policy);
int aclrtFree(void *address);
int aclrtMallocHost(void **address, size_t size);
int aclrtFreeHost(void *address);
int aclrtGetMemInfo(int kind, size_t *unused, size_t *total);
}

static C_Status status(int error) { return error ? C_FAILED : C_SUCCESS; }
static C_Status copy(void *to, const void *from, size_t size) { return memmove(to, from, size), C_SUCCESS; }
template <class... Arguments> static C_Status idle(Arguments...) { return C_SUCCESS; }

void InitPlugin(CustomRuntimeParams *params) {
    PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
    params->device_type = const_cast<char *>("npu");
    params->sub_device_type = const_cast<char *>("Ascend910");
    C_DeviceInterface &is = *params->interface;
    memset(&is, 0, sizeof is);

    is.set_device = [](C_Device device) { return status(aclrtSetDevice(device->id)); };
    is.get_device = [](C_Device device) { return status(aclrtGetDevice(&device->id)); };
    is.get_device_count = [](size_t *count) {
        uint32_t found = 0;
        return aclrtGetDeviceCount(&found), *count = found, C_SUCCESS;
    };
    is.get_device_list = [](size_t *devices) {
        uint32_t count = 0;
        for (aclrtGetDeviceCount(&count); count--;) devices[count] = count;
        return C_SUCCESS;
    };

    is.create_stream = [](C_Device device, C_Stream *stream) {
        return status(aclrtSetDevice(device->id) || aclrtCreateStream(stream));
    };
    is.create_event = [](C_Device, C_Event *event) { return *event = reinterpret_cast<C_Event>(new char), C_SUCCESS; };
    is.destroy_stream = is.synchronize_stream = idle;
    is.destroy_event = is.synchronize_event = idle;
    is.record_event = is.stream_wait_event = idle;
    is.synchronize_device = idle;

    is.device_memory_allocate = [](C_Device, void **at, size_t size) { return status(aclrtMalloc(at, size, 0)); };
    is.device_memory_deallocate = [](C_Device, void *at, size_t) { return status(aclrtFree(at)); };
    is.host_memory_allocate = [](C_Device, void **at, size_t size) { return status(aclrtMallocHost(at, size)); };
    is.host_memory_deallocate = [](C_Device, void *at, size_t) { return status(aclrtFreeHost(at)); };
    is.device_memory_stats = [](C_Device, size_t *all, size_t *left) { return status(aclrtGetMemInfo(0, left, all)); };
    is.device_min_chunk_size = [](C_Device, size_t *size) { return *size = 512, C_SUCCESS; };
    is.memory_copy_h2d = is.memory_copy_d2h = is.memory_copy_d2d = [](C_Device, void *to, const void *from, size_t size) {
        return copy(to, from, size);
    };
}
