#include "cuda/driver.h"
#include "base/error.h"
#include "cuda/cuda.h"
#include <dlfcn.h>
#include <pthread.h>

enum { OUT_OF_MEMORY = 2, MAJOR_CAPABILITY = 75, MINOR_CAPABILITY = 76, STREAM_NON_BLOCKING = 1 };
/* CUDA 11.8 brought the kernels' version of PTX. */
enum { OLDEST_DRIVER = 11080, OLDEST_CAPABILITY = 75, MOST_DEVICES = 128 };

wk_driver wk_cu;
static wk_error load_error;

wk_status wk_cuda_status(int result, const char *action, wk_error *error) {
    if (!result) return WK_OK;
    const char *text = NULL;
    (void)wk_cu.GetErrorString(result, &text);
    return wk_fail(error, result == OUT_OF_MEMORY ? WK_NO_MEMORY : WK_INTERNAL,
                   "CUDA could not %s: %s (error %d)", action, text ? text : "unknown error", result);
}

static wk_status load(wk_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return wk_fail(error, WK_INTERNAL, "NVIDIA's driver cannot be loaded: %s", dlerror());
#define FIND(name, suffix, ...)                                                                              \
    if (!(*(void **)&wk_cu.name = dlsym(library, "cu" #name suffix)))                                        \
        return wk_fail(error, WK_INTERNAL, "NVIDIA's driver lacks %s", "cu" #name suffix);
    WK_DRIVER_CALLS(FIND)
    int version = 0;
    WK_TRY(wk_cuda_status(wk_cu.Init(0), "start", error));
    WK_TRY(wk_cuda_status(wk_cu.DriverGetVersion(&version), "tell its version", error));
    if (version >= OLDEST_DRIVER) return WK_OK;
    return wk_fail(error, WK_INTERNAL, "the driver is for CUDA %d.%d, and Wick needs 11.8", version / 1000,
                   version % 1000 / 10);
}

static void load_once(void) { (void)load(&load_error); }

static wk_status find_device(int device, int *handle, wk_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (load_error.status != WK_OK) return wk_fail(error, load_error.status, "%s", load_error.message);
    if (device < 0 || device >= MOST_DEVICES)
        return wk_fail(error, WK_BAD_ARGUMENT, "there is no GPU %d", device);
    return wk_cuda_status(wk_cu.DeviceGet(handle, device), "find the GPU", error);
}

wk_status wk_cuda_check_device(int device, wk_error *error) {
    int handle = 0, major = 0, minor = 0;
    WK_TRY(find_device(device, &handle, error));
    WK_TRY(wk_cuda_status(wk_cu.DeviceGetAttribute(&major, MAJOR_CAPABILITY, handle), "describe the GPU",
                          error));
    WK_TRY(wk_cuda_status(wk_cu.DeviceGetAttribute(&minor, MINOR_CAPABILITY, handle), "describe the GPU",
                          error));
    if (10 * major + minor >= OLDEST_CAPABILITY) return WK_OK;
    return wk_fail(error, WK_INTERNAL, "GPU %d has compute capability %d.%d, and Wick needs 7.5", device,
                   major, minor);
}

wk_status wk_cuda_enter(int device, wk_error *error) {
    static void *_Atomic contexts[MOST_DEVICES];
    void *context = device >= 0 && device < MOST_DEVICES ? contexts[device] : NULL;
    if (!context) {
        int handle = 0;
        WK_TRY(find_device(device, &handle, error));
        WK_TRY(wk_cuda_status(wk_cu.DevicePrimaryCtxRetain(&context, handle), "open the GPU", error));
        contexts[device] = context;
    }
    return wk_cuda_status(wk_cu.CtxPushCurrent(context), "select the GPU", error);
}

void wk_cuda_leave(void) { (void)wk_cu.CtxPopCurrent(&(void *){0}); }

wk_status wk_cuda_new_stream(int device, void **stream, wk_error *error) {
    WK_TRY(wk_cuda_enter(device, error));
    const int result = wk_cu.StreamCreate(stream, STREAM_NON_BLOCKING);
    wk_cuda_leave();
    return wk_cuda_status(result, "make a stream", error);
}
