// Kernel launches, and the descriptions of their arguments.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "fake.h"

// How many operators on this thread are running with values.py waiting to fill in their results.
static thread_local int depth = 0;

int fake::launch(const char* kernel) {
  ++launches;
  return depth ? 0 : fail(std::string("there are no values for the kernel ") + kernel + ".");
}

extern "C" {
int fake_cann_enter() { return depth++; }
void fake_cann_leave() { --depth; }
int fake_cann_syncs() { return fake::syncs; }
int fake_cann_launches() { return fake::launches; }

int aclopCompileAndExecute(const char* kernel) { return fake::launch(kernel); }
int aclopCompileAndExecuteV2(const char* kernel) { return fake::launch(kernel); }
}

struct Tensor {
  char* storage;
  int64_t offset;
  int dtype;
  std::vector<int64_t> shape, strides;

  int64_t item_size() const {
    switch (dtype) {  // aclDataType
      case 2: case 4: case 12: case 35: case 36: return 1;
      case 1: case 6: case 7: case 27: return 2;
      case 0: case 3: case 8: case 33: return 4;
      case 17: return 16;
      default: return 8;
    }
  }
  char* data() const { return storage + offset * item_size(); }
  size_t bytes() const { return std::accumulate(shape.begin(), shape.end(), item_size(), std::multiplies{}); }

  // For a mask, whose elements are bytes.
  int64_t count_nonzero(const char* start, size_t dim = 0) const {
    if (dim == shape.size()) return *start != 0;
    int64_t count = 0;
    for (int64_t index = 0; index < shape[dim]; ++index) count += count_nonzero(start + index * strides[dim], dim + 1);
    return count;
  }
};

extern "C" {
Tensor* aclCreateTensor(const int64_t* shape, uint64_t dims, int dtype, const int64_t* strides, int64_t offset,
                        int /*format*/, const int64_t* /*storage_shape*/, uint64_t /*storage_dims*/, char* storage) {
  return new Tensor{storage, offset, dtype, {shape, shape + dims}, {strides, strides + dims}};
}

int aclDestroyTensor(Tensor* tensor) {
  delete tensor;
  return 0;
}

// Indexing with a mask launches this kernel, and then asks for the shape of its result.
int aclnnNonzeroV2GetWorkspaceSize(const Tensor* mask, Tensor* indices) {
  indices->shape = {static_cast<int64_t>(mask->shape.size()), mask->count_nonzero(mask->data())};
  return 0;
}

int aclGetViewShape(const Tensor* tensor, int64_t** shape, uint64_t* dims) {
  ++fake::syncs;  // CANN has waited for the kernel
  *dims = tensor->shape.size();
  std::ranges::copy(tensor->shape, *shape = new int64_t[*dims]);  // the caller deletes it
  return 0;
}

// ProcessGroupHCCL pads a flat tensor with zeros without going through the dispatcher, so this kernel is real there.
int aclnnConstantPadNdGetWorkspaceSize(const Tensor* input, void* /*pad*/, void* /*value*/, Tensor* output) {
  if (!depth) {
    std::memset(output->data(), 0, output->bytes());
    std::memcpy(output->data(), input->data(), input->bytes());
  }
  return 0;
}

int aclnnConstantPadNd() {
  ++fake::launches;
  return 0;
}
}

MAKES_HANDLE(aclCreateScalar) SUCCEEDS(aclDestroyScalar)
MAKES_HANDLE(aclCreateScalarList) SUCCEEDS(aclDestroyScalarList)
MAKES_HANDLE(aclCreateIntArray) SUCCEEDS(aclDestroyIntArray)
MAKES_HANDLE(aclCreateFloatArray) SUCCEEDS(aclDestroyFloatArray)
MAKES_HANDLE(aclCreateBoolArray) SUCCEEDS(aclDestroyBoolArray)
MAKES_HANDLE(aclCreateTensorList) SUCCEEDS(aclDestroyTensorList)

// The older interface, for kernels that CANN compiles as they are called.
MAKES_HANDLE(aclCreateTensorDesc) SUCCEEDS(aclDestroyTensorDesc)
MAKES_HANDLE(aclCreateDataBuffer) SUCCEEDS(aclDestroyDataBuffer)
MAKES_HANDLE(aclopCreateAttr) SUCCEEDS(aclopDestroyAttr)
SUCCEEDS(aclSetTensorDescName) SUCCEEDS(aclSetTensorFormat) SUCCEEDS(aclSetTensorPlaceMent) SUCCEEDS(aclSetTensorShape)
SUCCEEDS(aclopSetAttrBool) SUCCEEDS(aclopSetAttrDataType) SUCCEEDS(aclopSetAttrFloat) SUCCEEDS(aclopSetAttrInt)
SUCCEEDS(aclopSetAttrString) SUCCEEDS(aclopSetAttrListBool) SUCCEEDS(aclopSetAttrListFloat)
SUCCEEDS(aclopSetAttrListInt) SUCCEEDS(aclopSetAttrListListInt) SUCCEEDS(aclSetCompileopt)

extern "C" {
// The one option that torch_npu reads back is whether kernels are compiled just in time.
size_t aclGetCompileoptSize() { return sizeof "disable"; }

int aclGetCompileopt(int /*option*/, char* value, size_t /*size*/) {
  std::strcpy(value, "disable");
  return 0;
}
}
