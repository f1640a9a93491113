// Finds the environment plugin that NCCL would have loaded, had it not found ours.
#pragma once

// The library that HUSHRING_ENV_PLUGIN names, else one that NCCL_ENV_PLUGIN names, else the next libnccl-env.so on the
// search path of the object that holds the address `nccl`. Never one of Hushring's, and null if there is none.
void* openSitePlugin(const void* nccl);
