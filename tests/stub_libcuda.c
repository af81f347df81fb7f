// A libcuda.so.1 for test_c_launcher.py: an H100 that runs nothing, and lists each launch as JSON.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A device pointer is a host address with these top bits, which tell it from any other parameter.
const CUdeviceptr stub_pointer_tag = 0xDEULL << 56;

struct CUfunc_st {
  char* name;
  char* parameter_sizes;  // A byte for each, and then a zero.
};

// The real driver reads these from the binary.
void stub_set_parameter_sizes(CUfunction function, const char* sizes) {
  function->parameter_sizes = strdup(sizes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  FILE* log = fopen(getenv("STUB_LIBCUDA_LOG"), "a");
  fprintf(log, "{\"name\": \"%s\", \"function\": %zu", function->name, (size_t)function);
  fprintf(log, ", \"grid\": [%u, %u, %u]", config->gridDimX, config->gridDimY, config->gridDimZ);
  fprintf(log, ", \"block\": [%u, %u, %u]", config->blockDimX, config->blockDimY,
          config->blockDimZ);
  fprintf(log, ", \"shared\": %u, \"stream\": %zu", config->sharedMemBytes,
          (size_t)config->hStream);
  fprintf(log, ", \"attributes\": [");
  for (unsigned i = 0; i < config->numAttrs; i++) {
    int value;  // The rest of the union may be uninitialised.
    memcpy(&value, &config->attrs[i].value, sizeof value);
    fprintf(log, "%s[%d, %d]", i ? ", " : "", config->attrs[i].id, value);
  }
  fprintf(log, "], \"parameters\": [");
  for (int i = 0; function->parameter_sizes[i]; i++) {
    fprintf(log, "%s\"", i ? ", " : "");
    for (int byte = 0; byte < function->parameter_sizes[i]; byte++) {
      fprintf(log, "%02x", ((unsigned char*)parameters[i])[byte]);
    }
    fprintf(log, "\"");
  }
  fprintf(log, "]}\n");
  fclose(log);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* found, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr*)found = stub_pointer_tag | address;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* binary) {
  *module = (CUmodule)1;
  return memcmp(binary, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = calloc(1, sizeof **function);
  (*function)->name = strdup(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 * 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = "refused by stub_libcuda.c";
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int v) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache c) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule m) { return CUDA_SUCCESS; }

// Triton links to these, and does not call them here.
CUresult cuCtxGetDevice(CUdevice* d) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t* v, CUlimit l) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetCurrent(CUcontext c) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit l, size_t v) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* c, CUdevice d) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int* v) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus* c) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
