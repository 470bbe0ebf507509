// The rest of what the wheel names. These are weak, so that a definition in another file takes their place.
#include "fake.h"

#define WEAK extern "C" __attribute__((weak)) int

// A kernel has two functions: one takes the arguments and sizes the workspace, and the other launches.
#define KERNEL(name)                          \
  WEAK name##GetWorkspaceSize() { return 0; } \
  WEAK name() { return fake::launch(#name); }

static int not_simulated(const char* name) { return fake::fail(std::string(name) + " is not simulated."); }

#define NOT_SIMULATED(name) \
  WEAK name() { return not_simulated(#name); }

#include "symbols.inc"  // written by build.py
