#include <ATen/core/Tensor.h>
#include <torch/library.h>

void twice_on_gpu(float* values, int count);

at::Tensor twice(const at::Tensor& input) {
  at::Tensor output = input.contiguous().clone();
  if (!output.is_cuda()) return output.mul_(2);
  twice_on_gpu(output.data_ptr<float>(), output.numel());
  return output;
}

TORCH_LIBRARY(doubler, library) { library.def("twice", twice); }
