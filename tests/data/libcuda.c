/* A stand-in for the NVIDIA driver's library. The build sets STATUS, VERSION and DEVICES. STATUS -2 crashes, and -3
   hangs. */
#include <stdlib.h>
#include <unistd.h>

int cuInit(unsigned flags) {
    if (STATUS == -2) __builtin_trap();
    if (STATUS == -3) pause();
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return 100;
    return flags ? 1 : STATUS;
}

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = DEVICES;
    return STATUS ? 3 : 0;
}

int cuGetErrorName(int status, const char **name) {
    switch (status) {
    case 0: *name = "CUDA_SUCCESS"; return 0;
    case 34: *name = "CUDA_ERROR_STUB_LIBRARY"; return 0;
    case 100: *name = "CUDA_ERROR_NO_DEVICE"; return 0;
    case 802: *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0;
    case 803: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0;
    case 804: *name = "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE"; return 0;
    case 999: *name = "CUDA_ERROR_UNKNOWN"; return 0;
    default: *name = 0; return 1;
    }
}
