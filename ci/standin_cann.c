/* The functions of the stand-in CANN that have an effect or an output. standin_cann.py appends stubs for the rest. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define API /* marks the hand-written exports */
static const char *get_env(const char *name, const char *fallback) {
  const char *value = getenv(name);
  return value && *value ? value : fallback;
}
static int get_cube_count(void) { return atoi(get_env("STANDIN_CUBES", "20")); }
static int trace_call(const char *name) {
  const char *path = getenv("STANDIN_TRACE");
  FILE *f = path ? fopen(path, "a") : NULL;
  if (f) { fprintf(f, "%s\n", name); fclose(f); }
  return 0;
}
static int create_handle(void **p) { *p = calloc(1, 64); return 0; }
static int allocate_aligned(void **p, size_t n) { return posix_memalign(p, 512, n ? n : 1) ? 207001 : 0; }
static int copy_checked(void *d, size_t cap, const void *s, size_t n) { if (n > cap) return 107000; memmove(d, s, n); return 0; }
static int device_is_set;
static char dummy_handle[64];
#define HBM_BYTES (64ll << 30)
#define L2_BYTES (192ll << 20)

API const char *aclrtGetSocName(void) { return get_env("STANDIN_SOC", "Ascend910B3"); }
API const char *aclGetRecentErrMsg(void) { return ""; }
API int aclsysGetVersionStr(char *pkg, char *out) { snprintf(out, 64, "%s", get_env("STANDIN_CANN", "9.1.0")); return 0; }
API int aclsysGetCANNVersion(int pkg, char *out) { /* full[128], then major, minor, release, patch [64] each */
  memset(out, 0, 384);
  aclsysGetVersionStr(NULL, out);
  sscanf(out, "%63[^.].%63[^.].%63[^.]", out + 128, out + 192, out + 256);
  return 0;
}
API size_t aclGetCompileoptSize(int opt) { return sizeof "disable"; }
API int aclGetCompileopt(int opt, char *out, size_t n) { snprintf(out, n, "disable"); return 0; }
API int aclrtGetDeviceCount(uint32_t *n) { *n = 1; return 0; }
API int aclrtSetDevice(int d) { if (d) return 107001; device_is_set = 1; return 0; }
API int aclrtGetDevice(int *d) { if (!device_is_set) return 107002; *d = 0; return 0; }
API int aclrtGetCurrentContext(void **c) { *c = dummy_handle; return 0; }
API int aclrtGetPrimaryCtxState(int d, uint32_t *flags, int *active) { *active = device_is_set; return 0; }
API int aclrtGetLogicDevIdByUserDevId(int d, int *out) { *out = d; return 0; }
API int aclGetDeviceCapability(uint32_t d, int attribute, int64_t *v) { *v = attribute == 0 ? get_cube_count() : attribute == 1 ? 2 * get_cube_count() : L2_BYTES; return 0; }
API int aclrtGetDeviceInfo(uint32_t d, int attribute, int64_t *v) {
  switch (attribute) {
    case 101: case 102: *v = get_cube_count(); return 0;
    case 201: *v = 2 * get_cube_count(); return 0;
    case 301: *v = HBM_BYTES; return 0;
    case 302: *v = L2_BYTES; return 0;
    default: return 207000;
  }
}
API int aclrtGetResInCurrentThread(int vector, uint32_t *v) { *v = get_cube_count() * (vector ? 2 : 1); return 0; }
API int aclrtGetDeviceResLimit(int d, int vector, uint32_t *v) { return aclrtGetResInCurrentThread(vector, v); }
API int aclrtGetStreamResLimit(void *s, int vector, uint32_t *v) { return aclrtGetResInCurrentThread(vector, v); }
API int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total) { *free_bytes = *total = HBM_BYTES; return 0; }
API int aclrtMalloc(void **p, size_t n, int policy) { return allocate_aligned(p, n); }
API int aclrtMallocAlign32(void **p, size_t n, int policy) { return allocate_aligned(p, n); }
API int aclrtMallocHost(void **p, size_t n) { return allocate_aligned(p, n); }
API int aclrtFree(void *p) { free(p); return 0; }
API int aclrtFreeHost(void *p) { free(p); return 0; }
API int aclrtMemcpy(void *d, size_t cap, const void *s, size_t n) { return copy_checked(d, cap, s, n); }
API int aclrtMemcpyAsync(void *d, size_t cap, const void *s, size_t n) { return copy_checked(d, cap, s, n); }
API int aclrtMemcpyAsyncWithCondition(void *d, size_t cap, const void *s, size_t n) { return copy_checked(d, cap, s, n); }
API int aclrtMemset(void *d, size_t cap, int v, size_t n) { memset(d, v, n); return 0; }
API int aclrtMemsetAsync(void *d, size_t cap, int v, size_t n) { memset(d, v, n); return 0; }
API int aclrtCreateStream(void **s) { return create_handle(s); }
API int aclrtCreateStreamWithConfig(void **s) { return create_handle(s); }
API int aclrtStreamQuery(void *s, int *status) { *status = 0; return 0; }
API int aclrtCreateEventWithFlag(void **e) { return create_handle(e); }
API int aclrtCreateEventExWithFlag(void **e) { return create_handle(e); }
API int aclrtQueryEventStatus(void *e, int *status) { *status = 1; return 0; }
API int aclrtEventElapsedTime(float *ms) { *ms = 1; return 0; }
static void *capturing_stream; /* the stream whose calls are being captured into a graph */
API int aclmdlRICaptureBegin(void *s, int mode) { capturing_stream = s; return trace_call("aclmdlRICaptureBegin"); }
API int aclmdlRICaptureEnd(void *s, void **model) { capturing_stream = NULL; *model = dummy_handle; return 0; }
API int aclmdlRICaptureGetInfo(void *s, int *status, void **model) {
  *status = s && s == capturing_stream;
  if (*status && model) *model = dummy_handle;
  return 0;
}
API int aclrtBinaryLoadFromData(const void *bin, size_t n, void *opt, void **h) { return create_handle(h); }
API int aclrtBinaryGetFunction(void *bin, const char *name, void **h) { return create_handle(h); }
API int aclrtGetHardwareSyncAddr(void **p) { *p = dummy_handle; return 0; }
API int rtGetC2cCtrlAddr(void **p, uint32_t *n) { *p = dummy_handle; *n = sizeof dummy_handle; return 0; }
