// Which cards there are, what they say of themselves, and starting them.
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "fake.h"

// The process is Python, so these need neither its headers nor its library.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void PyErr_Print();
}

namespace {

bool has_started = false;
thread_local int current = -1;

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

int installed() { return std::atoi(setting("FAKE_NPU_COUNT", "8")); }

// The physical number of each visible card. The variable is read once, at the first question about a card.
const std::vector<int>& visible() {
  static const std::vector<int> cards = [] {
    std::vector<int> found;
    const int count = installed();
    const char* chosen = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (!chosen) {
      for (int card = 0; card < count; ++card) found.push_back(card);
      return found;
    }
    // The list must ascend, and ends at the first number that is no card.
    std::istringstream list(chosen);
    for (int card; list >> card && card >= 0 && card < count; list.ignore()) {
      if (!found.empty() && card <= found.back()) return std::vector<int>{};
      found.push_back(card);
    }
    return found;
  }();
  return cards;
}

template <class Number>
int answer(Number* out, int64_t value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {
int fake_cann_has_started() { return has_started; }

// Registering the values here leaves the wheel unedited, whichever of torch and torch_npu is imported first.
int aclInit() {
  has_started = true;
  const int state = PyGILState_Ensure();
  const bool is_loaded = PyImport_ImportModule("fake_cann.values");
  if (!is_loaded) PyErr_Print();
  PyGILState_Release(state);
  return is_loaded ? 0 : fake::fail("the module fake_cann.values does not load.");
}

const char* aclGetRecentErrMsg() {
  static thread_local std::string message;
  message = std::move(fake::last_error);
  fake::last_error.clear();
  return message.c_str();
}

// The driver counts cards without starting the runtime.
int drvGetDevNum(int* count) { return answer(count, installed()); }

int aclrtGetDeviceCount(uint32_t* count) { return answer(count, visible().size()); }

int aclrtSetDevice(int device) {
  if (device < 0 || device >= static_cast<int>(visible().size())) {
    fake::fail("there is no card " + std::to_string(device) + ".");
    return 107001;  // ACL_ERROR_RT_INVALID_DEVICEID
  }
  current = device;
  return 0;
}

int aclrtGetDevice(int* device) { return current < 0 ? 107002 /* ACL_ERROR_RT_CONTEXT_NULL */ : answer(device, current); }

// A context is its card's number plus one.
int aclrtGetCurrentContext(intptr_t* context) { return answer(context, current + 1); }
int aclrtSetCurrentContext(intptr_t context) { return aclrtSetDevice(context - 1); }

const char* aclrtGetSocName() { return "Ascend910B3"; }

// Its last byte is the card's physical number.
int aclrtDeviceGetUuid(int device, char* uuid) {
  std::memset(uuid, 0, 16);
  uuid[15] = visible().at(device);
  return 0;
}

// These ask for numbers of cores, and the like.
int aclGetDeviceCapability(uint32_t /*device*/, int /*what*/, int64_t* value) { return answer(value, 20); }
int aclrtGetDeviceInfo(uint32_t /*device*/, int /*what*/, int64_t* value) { return answer(value, 20); }
int aclrtGetDeviceResLimit(int /*device*/, int /*what*/, uint32_t* value) { return answer(value, 20); }
int aclrtGetSysParamOpt(int /*option*/, int64_t* value) { return answer(value, 0); }
int aclrtDeviceCanAccessPeer(int* can) { return answer(can, 1); }

int aclsysGetCANNVersion(int package, char* version) {
  constexpr int kDriver = 7;
  std::strcpy(version, package == kDriver ? "25.2.0" : setting("FAKE_NPU_CANN", "8.5.0"));
  return 0;
}

int aclsysGetVersionStr(const char* package, char* version) {
  return aclsysGetCANNVersion(strcasecmp(package, "driver") ? 0 : 7, version);
}
}

SUCCEEDS(aclFinalize) SUCCEEDS(aclAppLog) SUCCEEDS(aclrtResetDevice) SUCCEEDS(aclrtDeviceEnablePeerAccess)
SUCCEEDS(aclrtSetDeviceSatMode) SUCCEEDS(aclrtCtxSetSysParamOpt) SUCCEEDS(aclrtSetSysParamOpt)
SUCCEEDS(aclrtSetOpExecuteTimeOut) SUCCEEDS(aclrtSetOpWaitTimeout) SUCCEEDS(aclrtGetLastError)
SUCCEEDS(aclrtPeekAtLastError) SUCCEEDS(aclmdlInitDump) SUCCEEDS(aclmdlFinalizeDump)

// The profiler starts and stops, and records nothing of the card.
MAKES_HANDLE(aclprofCreateConfig) SUCCEEDS(aclprofDestroyConfig) SUCCEEDS(aclprofSetConfig) SUCCEEDS(aclprofInit)
SUCCEEDS(aclprofWarmup) SUCCEEDS(aclprofStart) SUCCEEDS(aclprofStop) SUCCEEDS(aclprofFinalize) SUCCEEDS(aclprofMarkEx)
SUCCEEDS(MsprofRegisterCallback)
