// The runtime calls that the bindings need, and the check of ids.
#include "ids.cuh"

namespace kgscore::cuda {
namespace {

// A warp per query.
__global__ void check_ids_kernel(IdSets sets, int64_t rows) {
  if (global_warp() < rows) assert_well_formed(sets, global_warp(), lane_index(), kWarp);
}

}  // namespace

int use_device(int device) { return cudaSetDevice(device); }

const char* error_text(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }

int check_ids(const IdSets& sets, int64_t rows, Stream stream) {
  return launch(check_ids_kernel, ceil_div(rows, kWarps), 0, stream, sets, rows);
}

}  // namespace kgscore::cuda
