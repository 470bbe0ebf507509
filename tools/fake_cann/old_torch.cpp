// Before 2.9, torch cannot hand Python a kernel that is about to be overridden. This files it under an unused key.
#include <ATen/core/dispatch/Dispatcher.h>

extern "C" void keep_kernel(const char* name, const char* overload) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto handle = dispatcher.findSchemaOrThrow(name, overload);
  const auto kernel = handle.operatorDef_->op.lookup(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1));
  new c10::RegistrationHandleRAII(  // it stays registered for the life of the process
      dispatcher.registerImpl(handle.operator_name(), c10::DispatchKey::PrivateUse3, kernel, {}, nullptr, ""));
}
