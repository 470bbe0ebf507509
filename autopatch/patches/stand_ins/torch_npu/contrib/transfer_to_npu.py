"""Does nothing. The pack device-torch maps "cuda" to the device, which is what torch_npu's module of this name does."""
