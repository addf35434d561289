// An extension of torch with a mutex of its own, which it holds while it calls an operator.
#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <mutex>
#include <vector>

static std::mutex mutex;
static std::vector<at::Tensor> buffer;

extern "C" void extend() {
    std::lock_guard guard(mutex);
    for (int index = 0; index < 500; index++)
        buffer.push_back(at::ones({16}));
}

extern "C" long length() {
    std::lock_guard guard(mutex);
    return buffer.size();
}
