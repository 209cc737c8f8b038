// The runtime calls that the bindings need, and the check of ids.
#include "device.cuh"

namespace kgscore::cuda {
namespace {

// A warp per query.
__global__ void check_ids_kernel(IdSets sets, int64_t rows) {
  if (global_warp() < rows) assert_well_formed(sets, global_warp(), lane_index(), kWarp);
}

}  // namespace

void use_device(int device) { check(cudaSetDevice(device)); }

const char* error_text(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }

int64_t tensor_core_bytes(int device) {
  // Check the PTX version of the code that the GPU runs, which may have been compiled for an older GPU.
  cudaFuncAttributes kernel;
  int bytes = 0;
  if (cudaSetDevice(device) || cudaFuncGetAttributes(&kernel, check_ids_kernel) || kernel.ptxVersion < 80) return 0;
  return cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) ? 0 : bytes;
}

void check_ids(const IdSets& sets, int64_t rows, Stream stream) {
  launch(check_ids_kernel, ceil_div(rows, kWarps), 0, stream, sets, rows);
}

}  // namespace kgscore::cuda
