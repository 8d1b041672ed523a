// What the shim's cuBLASLt and NCCL need of its driver.
#pragma once
#include <functional>

#include "threads.h"

struct Stream;

// The work runs only when something waits for it.
void enqueue(Stream* stream, std::function<void()> work);
